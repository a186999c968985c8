#include "core/base/text.h"
#include "tests/unit/checks.h"

Test(text, sizes)
{
    uint64_t bytes;
    cr_assert(parse_size("64M", &bytes) && bytes == 64 * MIB);
    cr_assert(parse_size("1.5gib", &bytes) && bytes == 1536 * MIB);
    cr_assert(parse_size("40GB", &bytes) && bytes == 40 * GIB);
    cr_assert(parse_size("7", &bytes) && bytes == 7);
    const char *const bad[] = {"", "G", "-1", "1e3", "0x10", "4Q", "4GG", "1.2.3", "99999P"};
    for (size_t i = 0; i < COUNT(bad); i++)
        cr_assert_not(parse_size(bad[i], &bytes), "%s", bad[i]);
}

Test(text, an_error_is_one_line_that_keeps_both_ends)
{
    struct error error;
    error_set(&error, -EIO, "a\nb\xff\xc3\xa9");
    cr_assert_str_eq(error.text, "a\\x0ab\\xff\xc3\xa9");
    error_set(&error, -EIO, "thing%5000s: cause", "");
    cr_assert(starts_with(error.text, "thing") && ends_with(error.text, ": cause"));
}
