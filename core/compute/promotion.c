#include "core/compute/promotion.h"

#define NONE DTYPE_COUNT

static bool is_wide_unsigned(enum dtype dtype)
{
    return dtype == DTYPE_U16 || dtype == DTYPE_U32 || dtype == DTYPE_U64;
}

static enum dtype complex_for(enum dtype dtype)
{
    return dtype == DTYPE_F64 || dtype == DTYPE_C128 ? DTYPE_C128 : DTYPE_C64;
}

/* NONE if they have no common type. */
static enum dtype join_equals(enum dtype a, enum dtype b)
{
    if (dtype_kind(a) < dtype_kind(b) ||
        (dtype_kind(a) == dtype_kind(b) && dtype_bits(a) < dtype_bits(b)))
        return join_equals(b, a);
    if (dtype_kind(a) == KIND_COMPLEX)
        return a == DTYPE_C128 ? a : complex_for(b);
    if (a == b || dtype_kind(a) > dtype_kind(b))
        return a;
    if (is_wide_unsigned(a) || is_wide_unsigned(b))
        return NONE;
    if (dtype_bits(a) > dtype_bits(b))
        return a;
    return dtype_kind(a) == KIND_FLOAT ? DTYPE_F32 : DTYPE_I16;
}

static enum dtype join_standings(enum dtype higher, enum dtype lower)
{
    if (higher == NONE || lower == NONE)
        return higher == NONE ? lower : higher;
    if (dtype_kind(lower) <= dtype_kind(higher))
        return higher;
    return dtype_kind(higher) == KIND_FLOAT ? complex_for(higher) : lower;
}

int promote(const struct typed *operands, size_t count, enum dtype *dtype, struct error *error)
{
    enum dtype of[] = {NONE, NONE, NONE};
    for (size_t i = 0; i < count; i++) {
        enum dtype own = operands[i].dtype, *so_far = &of[operands[i].standing];
        enum dtype joined = *so_far == NONE ? own : join_equals(*so_far, own);
        if (joined == NONE)
            return FAIL(error, EINVAL, "%s and %s have no common type; cast one of them",
                        dtype_name(*so_far), dtype_name(own));
        *so_far = joined;
    }
    if (of[A_NUMBER] == DTYPE_F64 && (of[A_SCALAR] != NONE || of[A_TENSOR] != NONE))
        of[A_NUMBER] = DTYPE_F32;
    *dtype = join_standings(of[A_TENSOR], join_standings(of[A_SCALAR], of[A_NUMBER]));
    return 0;
}
