#ifdef __x86_64__
#define TARGET __attribute__((target("avx2,fma")))
#define LANES 8
#define TILE_ROWS 4
#include "recurrent.h"

const Kernels avx2_kernels = {recurrent_forward, recurrent_backward};
#endif
