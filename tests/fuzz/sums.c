/* Each sum of a checksum file reads back the same from the line that is printed for it. */
#include "core/manifest/sums.h"
#include "tests/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    AUTO_FREE char *text = duplicate(data, size);
    struct sums_file file = sums_file_over(text, size);
    struct expected_sum sum, again;
    struct error error;
    char *path, *path_again;
    int result;
    while ((result = sums_file_next(&file, &sum, &path, &error)) > 0) {
        REQUIRE(*path && sum.algorithms);
        AUTO_BUFFER line = {0};
        sum_print(&line, SHA256, &sum.digest, path);
        REQUIRE(strpbrk(line.data, "\r\n") == line.data + line.size - 1);
        buffer_cut(&line, line.size - 1);
        REQUIRE(sum_parse(line.data, &again, &path_again, &error) == 1);
        REQUIRE(digest_equal(&sum.digest, &again.digest) && equal(path, path_again));
    }
    accepted(result, &error);
    return 0;
}
