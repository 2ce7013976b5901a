#include "cpu.h"

#ifdef __x86_64__
#include <cpuid.h>

int has_avx2;

/* The CPU must have it, and the system must save its registers. Not every compiler ships `__builtin_cpu_supports`. */
__attribute__((constructor)) static void look_for_avx2(void) {
    unsigned a, b, c, d;
    if (!__get_cpuid(1, &a, &b, &c, &d) || !(c & bit_OSXSAVE)) return;
    __asm__ volatile("xgetbv" : "=a"(a), "=d"(d) : "c"(0));
    has_avx2 = (a & 6) == 6 && __get_cpuid_count(7, 0, &a, &b, &c, &d) && b & bit_AVX2;
}
#endif
