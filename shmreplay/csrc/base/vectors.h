#pragma once

#include <stdlib.h> /* which defines __GLIBC__ */

/* Compiled twice, and chosen when the library is loaded. Both do the same sums in the same order.
 */
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(SHMREPLAY_NO_AVX2)
#define VECTORIZED __attribute__((target_clones("avx2", "default")))
#else
#define VECTORIZED
#endif

/* They may be read from anywhere. Copying there with memcpy would go through the stack in halves,
 * and a wide load waits long for two narrow stores. */
typedef double four_doubles __attribute__((vector_size(32), aligned(8)));
typedef long long four_integers __attribute__((vector_size(32), aligned(8)));
#define INLINED __attribute__((always_inline)) static inline
