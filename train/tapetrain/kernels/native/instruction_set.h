// All the arithmetic, for the instruction set of the file that includes this one. That file defines:
//   TARGET       the attribute that lets a function use the instructions
//   LANES        the floats in a vector
//   TILE_ROWS    how many rows of a product fit in the registers
//   LOW_PRODUCT  the 64-bit products of the low halves of 64-bit lanes
//   LOAD_FIRST   and STORE_FIRST, for part of a vector, if there are more than 4 lanes
//   KERNELS      the name of the result
#include "attention.h"
#include "convolution.h"
#include "dropout.h"
#include "layer_normalization.h"
#include "normalization.h"
#include "recurrent.h"
#include "winograd.h"

const Kernels KERNELS = {
    recurrent_forward, recurrent_backward, dropout, normalization_moments, normalization_sums, normalization_results,
    convolution, kernel_gradient, winograd_convolution, winograd_kernel_gradient, taps_to_points,
    attention, attention_gradient, layer_normalization, layer_normalization_gradient,
};
