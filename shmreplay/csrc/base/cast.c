/* Everything goes through float64. That rounds only 64-bit integers beyond 2**53, which no
 * smaller integer type could hold anyway; between the two 64-bit types there is a direct path, as
 * there is between float32 and bfloat16. */
#include "base/cast.h"

#include <math.h>

enum { BLOCK = 256 };

static double from_half(uint16_t half) {
    u64 magnitude = half & 0x7fff, bits = magnitude << 42;
    bits = magnitude >= 0x7c00 ? bits | 0x7ff0000000000000 : bits + ((u64)(1023 - 15) << 52);
    double value;
    memcpy(&value, &bits, sizeof value);
    if (magnitude < 0x400) value = (double)(int)magnitude * 0x1p-24;
    return half & 0x8000 ? -value : value;
}

static uint16_t to_half(double value) {
    u64 bits;
    memcpy(&bits, &value, sizeof bits);
    u64 sign = bits >> 48 & 0x8000, magnitude = bits & INT64_MAX;
    if (isnan(value)) return (uint16_t)(sign | 0x7e00);
    if (fabs(value) >= 65520) return (uint16_t)(sign | 0x7c00);
    if (fabs(value) < 0x1p-14) return (uint16_t)(sign | (u64)lrint(fabs(value) * 0x1p24));
    magnitude += ((u64)1 << 41) - 1 + (magnitude >> 42 & 1); /* to nearest, ties to even */
    return (uint16_t)(sign | ((magnitude >> 42) - ((1023 - 15) << 10)));
}

/* A bfloat16 is the upper half of a float32. */
static float from_bfloat(uint16_t bfloat) {
    u32 bits = (u32)bfloat << 16;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static uint16_t float_to_bfloat(float value) {
    u32 bits;
    memcpy(&bits, &value, sizeof bits);
    u32 rounded = bits + 0x7fff + (bits >> 16 & 1); /* to nearest, ties to even */
    return (uint16_t)((isnan(value) ? bits | 0x400000 : rounded) >> 16);
}

static uint16_t to_bfloat(double value) { return float_to_bfloat((float)value); }

#define BFLOAT_OVERFLOW 0x1.ffp127f

static size_t narrow_to_bfloat(uint16_t *to, const float *from, size_t n) {
    for (size_t i = 0; i < n; i++) {
        if (fabsf(from[i]) >= BFLOAT_OVERFLOW && !isinf(from[i])) return i;
        to[i] = float_to_bfloat(from[i]);
    }
    return n;
}

#define WIDEN(tag, T, convert)                                                                     \
    case tag:                                                                                      \
        for (size_t i = 0; i < n; i++) to[i] = convert(((const T *)from)[i]);                      \
        break

static void widen(double *to, const void *from, enum type type, size_t n) {
    switch (type) {
        WIDEN(BOOL, uint8_t, 0 !=);
        WIDEN(I8, int8_t, (double));
        WIDEN(I16, int16_t, (double));
        WIDEN(I32, int32_t, (double));
        WIDEN(I64, int64_t, (double));
        WIDEN(U8, uint8_t, (double));
        WIDEN(U16, uint16_t, (double));
        WIDEN(U32, uint32_t, (double));
        WIDEN(U64, uint64_t, (double));
        WIDEN(F16, uint16_t, from_half);
        WIDEN(F32, float, (double));
        WIDEN(BF16, uint16_t, (double)from_bfloat);
    default: memcpy(to, from, n * sizeof(double));
    }
}

#define NARROW_EXACTLY(tag, T, lowest, beyond)                                                     \
    case tag:                                                                                      \
        for (size_t i = 0; i < n; i++) {                                                           \
            if (!(from[i] >= (lowest) && from[i] < (beyond))) return i;                            \
            if ((double)(((T *)to)[i] = (T)from[i]) != from[i]) return i;                          \
        }                                                                                          \
        return n

#define NARROW_ROUNDING(tag, T, convert, overflow)                                                 \
    case tag:                                                                                      \
        for (size_t i = 0; i < n; i++) {                                                           \
            if (fabs(from[i]) >= (overflow) && !isinf(from[i])) return i;                          \
            ((T *)to)[i] = convert(from[i]);                                                       \
        }                                                                                          \
        return n

static size_t narrow(void *to, enum type type, const double *from, size_t n) {
    switch (type) {
        NARROW_EXACTLY(BOOL, uint8_t, 0, 2);
        NARROW_EXACTLY(I8, int8_t, -0x1p7, 0x1p7);
        NARROW_EXACTLY(I16, int16_t, -0x1p15, 0x1p15);
        NARROW_EXACTLY(I32, int32_t, -0x1p31, 0x1p31);
        NARROW_EXACTLY(I64, int64_t, -0x1p63, 0x1p63);
        NARROW_EXACTLY(U8, uint8_t, 0, 0x1p8);
        NARROW_EXACTLY(U16, uint16_t, 0, 0x1p16);
        NARROW_EXACTLY(U32, uint32_t, 0, 0x1p32);
        NARROW_EXACTLY(U64, uint64_t, 0, 0x1p64);
        NARROW_ROUNDING(F16, uint16_t, to_half, 65520);
        NARROW_ROUNDING(F32, float, (float), 0x1.ffffffp127);
        /* By way of float32, as torch rounds; so also what only that rounds up to the overflow. */
        NARROW_ROUNDING(BF16, uint16_t, to_bfloat, (double)BFLOAT_OVERFLOW - 0x1p103);
    default: memcpy(to, from, n * sizeof(double)); return n;
    }
}

size_t cast(void *to, enum type to_type, const void *from, enum type from_type, size_t n) {
    if (to_type == from_type) {
        copy_bytes(to, from, n * type_size(to_type));
        return n;
    }
    if (from_type == F64) return narrow(to, to_type, from, n);
    if (from_type == F32 && to_type == BF16) return narrow_to_bfloat(to, from, n);
    if (from_type == BF16 && to_type == F32) {
        for (size_t i = 0; i < n; i++) ((float *)to)[i] = from_bfloat(((const uint16_t *)from)[i]);
        return n;
    }
    if ((from_type == I64 && to_type == U64) || (from_type == U64 && to_type == I64)) {
        for (size_t i = 0; i < n; i++)
            if ((((i64 *)to)[i] = ((const i64 *)from)[i]) < 0) return i;
        return n;
    }
    for (size_t done = 0; done < n; done += BLOCK) {
        double wide[BLOCK];
        size_t count = n - done < BLOCK ? n - done : BLOCK;
        widen(wide, (const char *)from + done * type_size(from_type), from_type, count);
        size_t fit = narrow((char *)to + done * type_size(to_type), to_type, wide, count);
        if (fit < count) return done + fit;
    }
    return n;
}
