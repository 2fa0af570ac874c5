#ifdef __x86_64__
#include <immintrin.h>

#define TARGET __attribute__((target("avx2,fma")))
#define LANES 8
#define TILE_ROWS 4
#define LOW_PRODUCT(a, b) (Wide) _mm256_mul_epu32((__m256i)(a), (__m256i)(b))
#define FIRST(count) _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7))
#define LOAD_FIRST(from, count) _mm256_maskload_ps(from, FIRST(count))
#define STORE_FIRST(to, count, values) _mm256_maskstore_ps(to, FIRST(count), values)
#define KERNELS avx2_kernels
#include "instruction_set.h"
#endif
