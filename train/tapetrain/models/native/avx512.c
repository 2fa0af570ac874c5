#ifdef __x86_64__
#define TARGET __attribute__((target("avx512f,fma")))
#define LANES 16
#define TILE_ROWS 8
#include "recurrent.h"

const Kernels avx512_kernels = {recurrent_forward, recurrent_backward};
#endif
