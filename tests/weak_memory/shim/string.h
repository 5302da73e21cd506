/* GenMC has no copies of bytes, so rows move a word at a time. */
#pragma once

#include <stddef.h>

static inline void *copy_words(void *to, const void *from, size_t bytes) {
    if (bytes == 4) *(unsigned *)to = *(const unsigned *)from;
    for (size_t i = 0; i < bytes / 8; i++) ((long long *)to)[i] = ((const long long *)from)[i];
    return to;
}

static inline void *zero_words(void *to, int zero, size_t bytes) {
    for (size_t i = 0; i < bytes / 8; i++) ((long long *)to)[i] = 0;
    return to;
}

int memcmp(const void *one, const void *other, size_t bytes);
#define memcpy copy_words
#define memmove copy_words
#define memset zero_words
