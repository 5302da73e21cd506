/* Moving numbers between types and places without losing any. */
#pragma once

#include <string.h>

#include "base/layout.h"

enum type { BOOL, I8, I16, I32, I64, U8, U16, U32, U64, F16, F32, F64, BF16, NO_TYPE };

static inline size_t type_size(enum type type) {
    static const uint8_t sizes[] = {1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 4, 8, 2};
    return sizes[type];
}

/* Converts n aligned numbers, and returns how many came before the first that does not fit: one
 * that an integer or bool cannot hold exactly, or a finite one that would become infinite. */
size_t cast(void *to, enum type to_type, const void *from, enum type from_type, size_t n);

/* memcpy without the call, which costs more than copying a small field. */
static inline void copy_bytes(char *to, const char *from, size_t n) {
    if (n > 256) {
        memmove(to, from, n);
    } else if (n >= 16) {
        for (size_t at = 0; at + 16 < n; at += 16) {
            __asm__("" : "+r"(at)); /* or the compiler turns the loop back into the call */
            memmove(to + at, from + at, 16);
        }
        memmove(to + n - 16, from + n - 16, 16);
    } else if (n >= 8) {
        memmove(to, from, 8);
        memmove(to + n - 8, from + n - 8, 8);
    } else if (n >= 4) {
        memmove(to, from, 4);
        memmove(to + n - 4, from + n - 4, 4);
    } else if (n) {
        to[0] = from[0], to[n / 2] = from[n / 2], to[n - 1] = from[n - 1];
    }
}
