#pragma once

#include <stdlib.h> /* which defines __GLIBC__ */

/* Compiled twice, and chosen when the library is loaded. Both do the same sums in the same order. */
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(SHMREPLAY_NO_AVX2)
#define VECTORIZED __attribute__((target_clones("avx2", "default")))
#else
#define VECTORIZED
#endif
