/* Conversions among the floating-point dtypes, bit for bit the same on the host and on a GPU.
 * They round to nearest even, and F64 goes by way of F32, as in PyTorch. */
#pragma once

#ifdef __CUDACC__
#define PORTABLE static __device__ __forceinline__
#else
#include <string.h>
#define PORTABLE static inline __attribute__((always_inline))
#endif

PORTABLE unsigned f32_bits(float value)
{
    unsigned bits;
    memcpy(&bits, &value, sizeof(bits));
    return bits;
}

PORTABLE float f32_from_bits(unsigned bits)
{
    float value;
    memcpy(&value, &bits, sizeof(value));
    return value;
}

PORTABLE float bf16_to_f32(unsigned short half)
{
    return f32_from_bits((unsigned)half << 16);
}

PORTABLE unsigned short f32_to_bf16(float value)
{
    unsigned bits = f32_bits(value), rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    return (unsigned short)((bits & 0x7fffffff) > 0x7f800000 ? 0x7fc0 : rounded);
}

PORTABLE float f16_to_f32(unsigned short half)
{
    /* In F32's fields the value is 2^112 too small; a subnormal is its fraction times 2^-24. */
    unsigned magnitude = half & 0x7fffU, fields = magnitude << 13;
    unsigned small = f32_bits((float)(int)magnitude * 5.9604644775390625e-8F);
    unsigned bits = magnitude >= 0x7c00 ? fields | 0x7f800000 : fields + (112U << 23);
    return f32_from_bits((magnitude < 0x400 ? small : bits) | (half & 0x8000U) << 16);
}

PORTABLE unsigned short f32_to_f16(float value)
{
    unsigned bits = f32_bits(value), magnitude = bits & 0x7fffffff;
    unsigned normal = (magnitude - (112U << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    /* Adding a half leaves the value in units of 2^-24, rounded by the hardware. */
    unsigned small = f32_bits(f32_from_bits(magnitude) + 0.5F) - f32_bits(0.5F);
    unsigned half = magnitude < 0x38800000 ? small : normal;
    half = magnitude >= 0x477ff000 ? 0x7c00 : half;
    half = magnitude > 0x7f800000 ? 0x7e00 : half;
    return (unsigned short)(half | (bits >> 16 & 0x8000));
}
