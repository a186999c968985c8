#include "core/mesh/reduce.h"

#include "core/backend/floats.h"

enum { STRIP = 512 };

typedef void reducer(bool maximum, const void *const *inputs, size_t input_count, size_t count,
                     void *out);

#define SAME(value) (value)
#define ADD(a, b) ((a) + (b))
#define WRAPPING_ADD(a, b) ((uint64_t)(a) + (uint64_t)(b))
#define EITHER(a, b) ((a) | (b))

/* A NaN is not below anything and differs from itself, so a maximum keeps it. */
#define REDUCER(name, stored, wide, widen, narrow, add)                                            \
    static void name(bool maximum, const void *const *inputs, size_t input_count, size_t count,    \
                     void *out)                                                                    \
    {                                                                                              \
        for (size_t start = 0; start < count; start += STRIP) {                                    \
            wide totals[STRIP];                                                                    \
            size_t length = MIN(count - start, STRIP);                                             \
            for (size_t i = 0; i < length; i++)                                                    \
                totals[i] = widen(((const stored *)inputs[0])[start + i]);                         \
            for (size_t input = 1; input < input_count; input++)                                   \
                for (size_t i = 0; i < length; i++) {                                              \
                    wide old = totals[i],                                                          \
                         value = widen(((const stored *)inputs[input])[start + i]);                \
                    totals[i] = !maximum ? (wide)add(old, value)                                   \
                                : value > old || __builtin_isnan((double)value) ? value            \
                                                                                : old;             \
                }                                                                                  \
            for (size_t i = 0; i < length; i++)                                                    \
                ((stored *)out)[start + i] = narrow(totals[i]);                                    \
        }                                                                                          \
    }
#define PLAIN_REDUCER(name, type, add) REDUCER(name, type, type, SAME, SAME, add)

PLAIN_REDUCER(reduce_bool, uint8_t, EITHER)
PLAIN_REDUCER(reduce_u8, uint8_t, WRAPPING_ADD)
PLAIN_REDUCER(reduce_i8, int8_t, WRAPPING_ADD)
PLAIN_REDUCER(reduce_u16, uint16_t, WRAPPING_ADD)
PLAIN_REDUCER(reduce_i16, int16_t, WRAPPING_ADD)
PLAIN_REDUCER(reduce_u32, uint32_t, WRAPPING_ADD)
PLAIN_REDUCER(reduce_i32, int32_t, WRAPPING_ADD)
PLAIN_REDUCER(reduce_u64, uint64_t, WRAPPING_ADD)
PLAIN_REDUCER(reduce_i64, int64_t, WRAPPING_ADD)
PLAIN_REDUCER(reduce_f32, float, ADD)
PLAIN_REDUCER(reduce_f64, double, ADD)
REDUCER(reduce_f16, uint16_t, float, f16_to_f32, f32_to_f16, ADD)
REDUCER(reduce_bf16, uint16_t, float, bf16_to_f32, f32_to_bf16, ADD)

static reducer *const reducers[DTYPE_LIMIT] = {
    [DTYPE_BOOL] = reduce_bool, [DTYPE_U8] = reduce_u8,     [DTYPE_I8] = reduce_i8,
    [DTYPE_U16] = reduce_u16,   [DTYPE_I16] = reduce_i16,   [DTYPE_U32] = reduce_u32,
    [DTYPE_I32] = reduce_i32,   [DTYPE_U64] = reduce_u64,   [DTYPE_I64] = reduce_i64,
    [DTYPE_F16] = reduce_f16,   [DTYPE_BF16] = reduce_bf16, [DTYPE_F32] = reduce_f32,
    [DTYPE_F64] = reduce_f64,   [DTYPE_C64] = reduce_f32,   [DTYPE_C128] = reduce_f64,
};

bool can_reduce(enum dtype dtype, bool maximum)
{
    return reducers[dtype] && !(maximum && dtype_kind(dtype) == KIND_COMPLEX);
}

void reduce(enum dtype dtype, bool maximum, const void *const *inputs, size_t input_count,
            size_t count, void *out)
{
    reducers[dtype](maximum, inputs, input_count,
                    dtype_kind(dtype) == KIND_COMPLEX ? 2 * count : count, out);
}
