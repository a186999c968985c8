/* The functions that fuse: each only adds to its arguments' tree. */
#include "core/compute/expr.h"

/* Applies the operation to the arguments from `first` on as `common`, and the rest as they are. */
static int apply(const struct call *call, enum operation operation, uint32_t first,
                 enum dtype common, enum dtype result, struct expr **value, struct error *error)
{
    struct expr *arguments[3] = {0};
    struct shape shape = {0};
    for (uint32_t i = 0; i < call->count; i++) {
        struct expr *argument = call->arguments[i];
        TRY(shape_broadcast(&shape, &argument->shape, error));
        arguments[i] = i < first ? argument : expr_widen(call->program, argument, common);
    }
    *value = expr_apply(call->program, operation, result, arguments);
    (*value)->shape = shape;
    if (dtype_kind(result) <= KIND_INTEGER && result == common && result != held_type(result))
        *value = expr_apply(call->program, DO_round, result, value);
    return 0;
}

static int refuse(enum dtype dtype, const char *remedy, struct error *error)
{
    return FAIL(error, EINVAL, "it does not take %s; %s", dtype_name(dtype), remedy);
}

static int check_ordered(enum dtype dtype, struct error *error)
{
    return dtype_kind(dtype) == KIND_COMPLEX ? refuse(dtype, "complex numbers have no order", error)
                                             : 0;
}

int build_arithmetic(const struct call *call, struct expr **value, struct error *error)
{
    enum operation operation = call->function->variant;
    enum dtype dtype;
    TRY(common_type(call->arguments, call->count, &dtype, error));
    if (operation == DO_min || operation == DO_max)
        TRY(check_ordered(dtype, error));
    if (dtype == DTYPE_BOOL && (operation == DO_subtract || operation == DO_negate))
        return refuse(dtype, "for \"not x\", write x == 0", error);
    enum dtype result =
        operation != DO_abs || dtype_kind(dtype) != KIND_COMPLEX ? dtype : DTYPE_F64;
    TRY(apply(call, operation, 0, dtype, result, value, error));
    if (result != dtype && dtype == DTYPE_C64)
        *value = expr_widen(call->program, *value, DTYPE_F32);
    return 0;
}

int build_inexact(const struct call *call, struct expr **value, struct error *error)
{
    enum dtype dtype;
    TRY(common_type(call->arguments, call->count, &dtype, error));
    if (dtype_kind(dtype) < KIND_FLOAT)
        dtype = call->arguments[0]->is_number && call->arguments[call->count - 1]->is_number
                    ? DTYPE_F64
                    : DTYPE_F32;
    return apply(call, call->function->variant, 0, dtype, dtype, value, error);
}

int build_comparison(const struct call *call, struct expr **value, struct error *error)
{
    enum operation operation = call->function->variant;
    enum dtype dtype;
    TRY(common_type(call->arguments, call->count, &dtype, error));
    if (operation != DO_equal && operation != DO_unequal)
        TRY(check_ordered(dtype, error));
    /* So that x == 0.1 holds where x is the nearest to 0.1 that its type has. */
    for (uint32_t i = 0; i < call->count; i++) {
        struct expr **argument = &call->arguments[i];
        if (dtype_kind(dtype) >= KIND_FLOAT && (*argument)->dtype != dtype &&
            !(*argument)->shape.dims)
            *argument = expr_cast(call->program, *argument, dtype);
    }
    return apply(call, operation, 0, dtype, DTYPE_BOOL, value, error);
}

int build_isfinite(const struct call *call, struct expr **value, struct error *error)
{
    enum dtype dtype = call->arguments[0]->dtype;
    TRY(check_readable(call->arguments[0], error));
    return apply(call, DO_isfinite, 0, dtype_kind(dtype) < KIND_FLOAT ? DTYPE_F32 : dtype,
                 DTYPE_BOOL, value, error);
}

int build_clamp(const struct call *call, struct expr **value, struct error *error)
{
    enum dtype dtype;
    TRY(common_type(call->arguments, call->count, &dtype, error));
    TRY(check_ordered(dtype, error));
    struct call pair = {call->program, call->function, call->arguments, 2};
    TRY(apply(&pair, DO_max, 0, dtype, dtype, &call->arguments[1], error));
    pair.arguments++;
    return apply(&pair, DO_min, 0, dtype, dtype, value, error);
}

int build_where(const struct call *call, struct expr **value, struct error *error)
{
    struct expr **arguments = call->arguments;
    if (arguments[0]->dtype != DTYPE_BOOL)
        return FAIL(error, EINVAL, "its condition is %s, and must be BOOL, such as x != 0",
                    dtype_name(arguments[0]->dtype));
    enum dtype dtype;
    TRY(common_type(arguments + 1, 2, &dtype, error));
    if (arguments[1]->is_number && arguments[2]->is_number && !arguments[0]->is_number &&
        dtype == DTYPE_F64)
        dtype = DTYPE_F32;
    return apply(call, DO_where, 1, dtype, dtype, value, error);
}

int build_cast(const struct call *call, struct expr **value, struct error *error)
{
    TRY(check_readable(call->arguments[0], error));
    *value = expr_cast(call->program, call->arguments[0], call->function->variant);
    (*value)->is_number = false;
    return 0;
}

/* The variant is the number of arguments before the extents. */
int build_full(const struct call *call, struct expr **value, struct error *error)
{
    uint32_t first = (uint32_t)call->function->variant;
    struct expr *filling = first ? call->arguments[0] : expr_of_real(call->program, 0);
    TRY(check_computable(filling, error));
    if (filling->shape.dims)
        return FAIL(error, EINVAL, "its value has the shape %s, and must be a number or a scalar",
                    shape_text(&filling->shape).text);
    struct shape shape = {call->count - first};
    for (uint32_t i = 0; i < shape.dims; i++) {
        int64_t extent;
        TRY(expr_integer(call->arguments[first + i], "an extent", &extent, error));
        if (extent < 0)
            return FAIL(error, EINVAL, "an extent is negative");
        shape.at[i] = (uint64_t)extent;
    }
    TRY(shape_check(&shape, error));
    *value = expr_spread(call->program, filling, &shape);
    return 0;
}
