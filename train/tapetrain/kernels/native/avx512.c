#ifdef __x86_64__
#include <immintrin.h>

#define TARGET __attribute__((target("avx512f,fma")))
#define LANES 16
#define TILE_ROWS 8
#define LOW_PRODUCT(a, b) (Wide) _mm512_mul_epu32((__m512i)(a), (__m512i)(b))
#define LOAD_FIRST(from, count) _mm512_maskz_loadu_ps((1 << (count)) - 1, from)
#define STORE_FIRST(to, count, values) _mm512_mask_storeu_ps(to, (1 << (count)) - 1, values)
#define KERNELS avx512_kernels
#include "instruction_set.h"
#endif
