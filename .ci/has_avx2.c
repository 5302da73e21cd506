/* Linked into x86-64's wheels: the two names through which `target_clones` chooses its code.
 *
 * zig has them too, but in one object with its own memcpy and mathematics. Those would then take
 * the place of glibc's, which are quicker. The layout is libgcc's, and only AVX2 is asked about. */
#ifdef __x86_64__
#include <cpuid.h>

#pragma GCC visibility push(hidden)

enum { AVX2_FEATURE = 1 << 10, VECTOR_REGISTERS = 6 };
struct {
    unsigned vendor, type, subtype, features;
} __cpu_model;

int __cpu_indicator_init(void) {
    unsigned a, b, c, d;
    if (!__get_cpuid(1, &a, &b, &c, &d) || !(c & bit_OSXSAVE)) return 0;
    __asm__ volatile("xgetbv"
                     : "=a"(a), "=d"(d)
                     : "c"(0)); /* the registers that the kernel saves */
    if ((a & VECTOR_REGISTERS) == VECTOR_REGISTERS && __get_cpuid_count(7, 0, &a, &b, &c, &d) &&
        b & bit_AVX2)
        __cpu_model.features = AVX2_FEATURE;
    return 0;
}
#endif
