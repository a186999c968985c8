/* sum and amax. Their operand is fused into them, and so never needs memory. */
#include "core/compute/expr.h"

enum { MOST_PARTS = 1024 };

static int reduce_into(struct program *program, enum reduction reduction, struct shape parts,
                       struct expr **expr, struct error *error)
{
    struct value *result;
    TRY(value_new((*expr)->dtype, &parts, &result, error));
    TRY(fuse(program, *expr, reduction, result, error));
    *expr = expr_of_value(program, result);
    return 0;
}

int build_reduction(const struct call *call, struct expr **value, struct error *error)
{
    static const enum dtype totals[] = {[KIND_BOOL] = DTYPE_I64,
                                        [KIND_INTEGER] = DTYPE_I64,
                                        [KIND_FLOAT] = DTYPE_F64,
                                        [KIND_COMPLEX] = DTYPE_C128};
    struct program *program = call->program;
    enum reduction reduction = call->function->variant;
    struct expr *expr = expr_as_tensor(program, call->arguments[0]);
    TRY(check_computable(expr, error));
    enum dtype dtype = expr->dtype;
    uint64_t elements = shape_elements(&expr->shape, 0);
    if (reduction == REDUCE_MAX && dtype_kind(dtype) == KIND_COMPLEX)
        return FAIL(error, EINVAL, "it does not take %s; complex numbers have no order",
                    dtype_name(dtype));
    if (reduction == REDUCE_MAX && !elements)
        return FAIL(error, EINVAL, "the shape %s is empty, and so has no maximum",
                    shape_text(&expr->shape).text);
    if (reduction == REDUCE_SUM)
        expr = expr_widen(program, expr, totals[dtype_kind(dtype)]);

    uint64_t parts = MIN(elements / PART_ELEMENTS, MOST_PARTS);
    if (parts > 1)
        TRY(reduce_into(program, reduction, (struct shape){1, {parts}}, &expr, error));
    TRY(reduce_into(program, reduction, (struct shape){0}, &expr, error));
    *value = dtype_kind(dtype) >= KIND_FLOAT ? expr_cast(program, expr, dtype) : expr;
    return 0;
}
