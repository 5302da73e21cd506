/* SplitMix64. The state is one word, so each call can cheaply split off a stream of its own. */
#pragma once

#include "base/layout.h"

static inline u64 random_next(u64 *state) {
    u64 bits = *state += 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
}

static inline u64 random_below(u64 *state, u64 bound) {
    return (u64)((__uint128_t)random_next(state) * bound >> 64);
}

static inline double random_fraction(u64 *state) {
    return (double)(i64)(random_next(state) >> 11) * 0x1p-53;
}
