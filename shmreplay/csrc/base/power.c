/* Without branches or tables, so that the compiler vectorizes the loop. */
#include "base/power.h"

#include "base/layout.h"
#include "base/vectors.h"

#define LN_2 0.6931471805599453
#define SQRT_HALF_BITS 0x3fe6a09e667f3bcd
#define ROUNDER 0x1.8p52 /* adding it rounds to an integer, which the low bits then spell */

union number {
    double real;
    u64 bits;
};

INLINED u64 bits_of(double real) { return (union number){.real = real}.bits; }
INLINED double number_of(u64 bits) { return (union number){.bits = bits}.real; }

/* x = m * 2**e with m near 1, and ln(m) = 2 atanh((m - 1) / (m + 1)). */
INLINED double log_2(double x) {
    u64 biased = (bits_of(x) - SQRT_HALF_BITS + ((u64)1024 << 52)) >> 52;
    double e = number_of(bits_of(ROUNDER) + biased) - (ROUNDER + 1024);
    double m = number_of(bits_of(x) - ((biased - 1024) << 52));
    double s = (m - 1) / (m + 1), sum = 0;
    for (int odd = 13; odd > 0; odd -= 2) sum = sum * (s * s) + 2 / LN_2 / odd;
    return e + s * sum;
}

/* 2**whole times the Taylor series of the rest. */
INLINED double exp_2(double x) {
    double rounded = x + ROUNDER, rest = (x - (rounded - ROUNDER)) * LN_2, sum = 1;
    for (int k = 10; k > 0; k--) sum = 1 + sum * (rest * (1.0 / k));
    return number_of(bits_of(sum) + (bits_of(rounded) << 52));
}

VECTORIZED void raise_all(double *numbers, size_t n, double power) {
    if (power == 1) return;
    for (size_t i = 0; i < n; i++) numbers[i] = power * log_2(numbers[i]);
    for (size_t i = 0; i < n; i++) numbers[i] = exp_2(numbers[i]);
}
