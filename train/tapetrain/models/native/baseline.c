// SSE2 on x86-64, and NEON on Arm.
#define TARGET
#define LANES 4
#define TILE_ROWS 4
#include "recurrent.h"

const Kernels baseline_kernels = {recurrent_forward, recurrent_backward};
