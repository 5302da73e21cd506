/* Moving numbers between types and places without losing any. */
#pragma once

#include "base/bytes.h"

enum type { BOOL, I8, I16, I32, I64, U8, U16, U32, U64, F16, F32, F64, BF16, NO_TYPE };

static inline size_t type_size(enum type type) {
    static const uint8_t sizes[] = {1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 4, 8, 2};
    return sizes[type];
}

/* Converts n aligned numbers, and returns how many came before the first that does not fit: one
 * that an integer or bool cannot hold exactly, or a finite one that would become infinite. */
size_t cast(void *to, enum type to_type, const void *from, enum type from_type, size_t n);
