#include "core/compute/expr.h"

#include "core/compute/promotion.h"

struct expr *expr_new(struct program *program, struct expr expr)
{
    return *PUSH(program->expressions, duplicate(&expr, sizeof(expr)));
}

struct expr *expr_of_value(struct program *program, struct value *value)
{
    return expr_new(program, (struct expr){value->dtype, false, shape_of(value), DO_load,
                                           value->dtype, .value = value});
}

struct expr *expr_of_integer(struct program *program, int64_t number)
{
    return expr_new(program, (struct expr){DTYPE_I64, true, .operation = DO_constant, DTYPE_I64,
                                           .constant = (uint64_t)number});
}

struct expr *expr_of_real(struct program *program, double number)
{
    struct expr expr = {DTYPE_F64, true, .operation = DO_constant, DTYPE_F64};
    memcpy(&expr.constant, &number, sizeof(number));
    return expr_new(program, expr);
}

struct expr *expr_apply(struct program *program, enum operation operation, enum dtype result,
                        struct expr *const *arguments)
{
    struct expr expr = {result, true, arguments[0]->shape, operation};
    for (unsigned i = 0; i < operation_arguments(operation); i++) {
        expr.arguments[i] = arguments[i];
        expr.type = operation == DO_round ? result : held_type(arguments[i]->dtype);
        expr.is_number &= arguments[i]->is_number;
    }
    return expr_new(program, expr);
}

static struct expr *convert(struct program *program, struct expr *expr, enum dtype dtype)
{
    static const enum operation conversions[DTYPE_LIMIT] = {[DTYPE_I64] = DO_to_I64,
                                                            [DTYPE_U64] = DO_to_U64,
                                                            [DTYPE_F32] = DO_to_F32,
                                                            [DTYPE_F64] = DO_to_F64,
                                                            [DTYPE_C128] = DO_to_C128};
    if (dtype == DTYPE_BOOL && expr->dtype != DTYPE_BOOL)
        return expr_apply(program, DO_nonzero, dtype, &expr);
    if (held_type(dtype) != held_type(expr->dtype))
        return expr_apply(program, conversions[held_type(dtype)], dtype, &expr);
    struct expr *same = expr_new(program, *expr);
    same->dtype = dtype;
    return same;
}

/* Integers are always held exactly as they would be stored. */
struct expr *expr_widen(struct program *program, struct expr *expr, enum dtype dtype)
{
    bool narrows = dtype_kind(dtype) == KIND_INTEGER && dtype != expr->dtype && !expr->is_number;
    return (narrows ? expr_cast : convert)(program, expr, dtype);
}

struct expr *expr_cast(struct program *program, struct expr *expr, enum dtype dtype)
{
    struct expr *converted = convert(program, expr, dtype);
    if (dtype == held_type(dtype) || dtype == DTYPE_BOOL ||
        (expr->operation == DO_load && expr->type == dtype))
        return converted;
    return expr_apply(program, DO_round, dtype, &converted);
}

struct expr *expr_as_tensor(struct program *program, struct expr *expr)
{
    if (!expr->is_number)
        return expr;
    expr = convert(program, expr, expr->dtype == DTYPE_F64 ? DTYPE_F32 : expr->dtype);
    expr->is_number = false;
    return expr;
}

struct expr *expr_spread(struct program *program, struct expr *expr, const struct shape *shape)
{
    expr = expr_new(program, *expr_as_tensor(program, expr));
    expr->shape = *shape;
    return expr;
}

int expr_integer(const struct expr *expr, const char *what, int64_t *number, struct error *error)
{
    if (expr->operation != DO_constant || expr->dtype != DTYPE_I64 || !expr->is_number)
        return FAIL(error, EINVAL, "%s must be written as a whole number", what);
    *number = (int64_t)expr->constant;
    return 0;
}

int check_readable(const struct expr *expr, struct error *error)
{
    return held_type(expr->dtype) == DTYPE_COUNT
               ? FAIL(error, ENOTSUP, "it does not take %s", dtype_name(expr->dtype))
               : shape_check(&expr->shape, error);
}

int check_computable(const struct expr *expr, struct error *error)
{
    TRY(check_readable(expr, error));
    return dtype_kind(expr->dtype) == KIND_FLOAT && dtype_bits(expr->dtype) == 8
               ? FAIL(error, ENOTSUP, "it does not take %s; cast that first, as with bf16(x)",
                      dtype_name(expr->dtype))
               : 0;
}

int common_type(struct expr *const *operands, size_t count, enum dtype *dtype, struct error *error)
{
    struct typed types[3];
    for (size_t i = 0; i < count; i++) {
        const struct expr *operand = operands[i];
        TRY(check_computable(operand, error));
        types[i] = (struct typed){operand->dtype, operand->is_number    ? A_NUMBER
                                                  : operand->shape.dims ? A_TENSOR
                                                                        : A_SCALAR};
    }
    return promote(types, count, dtype, error);
}
