/* Fetching and copying small values, for which a call to memcpy costs more than the copy. */
#pragma once

#include <string.h>

#include "base/layout.h"

/* Into the second cache, to which more lines can be on their way at once than to the first. */
static inline void prefetch_to_read(const void *line) { __builtin_prefetch(line, 0, 2); }

/* Of a row. The processor fetches the rest by itself, once that is being read. */
static inline void prefetch_start(const char *row, size_t bytes) {
    size_t start = bytes < 256 ? bytes : 256;
    for (size_t at = 0; at < start; at += 64) prefetch_to_read(row + at);
    if (bytes % 64) prefetch_to_read(row + start - 1);
}

/* Also takes the line from other cores. On x86 the builtin does not, without a compiler flag. */
static inline void prefetch_to_write(const void *line) {
#ifdef __x86_64__
    __asm__("prefetchw (%0)" : : "r"(line));
#else
    __builtin_prefetch(line, 1);
#endif
}

/* For n from `piece` to twice that: the first so many bytes and the last, which may overlap. */
static inline void copy_ends(char *to, const char *from, size_t n, size_t piece) {
    memcpy(to, from, piece);
    memcpy(to + n - piece, from + n - piece, piece);
}

/* For n of 64 or more. */
static inline void copy_lines(char *to, const char *from, size_t n) {
    for (size_t at = 0; at + 64 <= n; at += 64) {
        __asm__("" : "+r"(at)); /* or the compiler turns the loop back into the call */
        memcpy(to + at, from + at, 64);
    }
    if (n % 64 > 16) memcpy(to + n - 64, from + n - 64, 64);
    else memcpy(to + n - 16, from + n - 16, 16);
}

// clang-format off
/* Expands to REPEAT(the best way to copy n bytes), so that a loop in REPEAT has no branch on n. */
#define BY_SIZE(REPEAT, to, from, n)                                                               \
    if (n > 16) {                                                                                  \
        if (n > 256) REPEAT(memmove(to, from, n))                                                  \
        else if (n >= 64) REPEAT(copy_lines(to, from, n))                                          \
        else if (n > 32) REPEAT(copy_ends(to, from, n, 32))                                        \
        else REPEAT(copy_ends(to, from, n, 16))                                                    \
    } else if (n == 4) REPEAT(memcpy(to, from, 4))                                                 \
    else if (n == 1) REPEAT(*to = *from)                                                           \
    else if (n == 8) REPEAT(memcpy(to, from, 8))                                                   \
    else if (n == 16) REPEAT(memcpy(to, from, 16))                                                 \
    else if (n > 8) REPEAT(copy_ends(to, from, n, 8))                                              \
    else if (n > 4) REPEAT(copy_ends(to, from, n, 4))                                              \
    else if (n) REPEAT(copy_ends(to, from, n, 2))

#define ONCE(copy) { copy; }
static inline void copy_bytes(char *to, const char *from, size_t n) { BY_SIZE(ONCE, to, from, n) }
// clang-format on
