/* The series of like tensors in a rank. */
#include "core/plan/series.h"
#include "tests/unit/checks.h"

/* A letter is a tensor: 'a' and 'b' differ in shape, 'A' and 'a' in type, and a digit is that many
 * KiB. */
static void expect(const char *kinds, const char *wanted)
{
    SCOPED(plan_free) struct plan plan = {0};
    struct error error;
    PUSH(plan.ranks, (struct plan_rank){0});
    for (const char *kind = kinds; *kind; kind++) {
        uint64_t shape[2] = {*kind == 'b' ? 3 : 2, *kind == 'b' ? 2 : 3}, offset;
        struct plan_tensor tensor = {.dtype = *kind == 'A' ? DTYPE_I8 : DTYPE_U8, .dims = 2};
        if (*kind <= '9') {
            shape[0] = (uint64_t)(*kind - '0') * KIB;
            tensor.dims = 1;
        }
        assert_ok(plan_add_tensor(&plan, tensor, shape, &offset, &error));
    }
    AUTO_BUFFER found = {0};
    AUTO_BUFFER text = {0};
    find_series(&plan, plan.ranks.at, &found);
    for (size_t i = 0; i < found.size / sizeof(struct attach_series); i++) {
        struct attach_series series = ((struct attach_series *)found.data)[i];
        buffer_printf(&text, "%s%u+%u*%u", i ? " " : "", series.first, series.period, series.count);
    }
    cr_assert_str_eq(buffer_text(&text), wanted);
}

Test(series, take_the_period_that_goes_furthest)
{
    expect("", "");
    expect("aaaa", "0+1*4");
    expect("abbabbabb", "0+3*3 1+3*3 2+3*3");
}

Test(series, end_where_the_type_the_shape_or_the_distance_changes)
{
    expect("aaAAbb", "0+1*2 2+1*2 4+1*2");
    expect("a1a1a2a", "0+2*3 1+2*2 5+1*1 6+1*1");
    expect("000", "0+1*3");
}

Test(series, have_no_tensor_in_common)
{
    expect("aabababaaa", "0+1*2 2+2*3 3+2*4 8+1*1");
}
