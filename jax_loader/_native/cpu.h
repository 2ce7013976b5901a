/* Code that is marked AVX2 may run only if `has_avx2`. */
#ifdef __x86_64__
#define AVX2 __attribute__((target("avx2")))
extern __attribute__((visibility("hidden"))) int has_avx2;
#endif
