// Loading the library defines its TensorFlow operations.
// All their memory is an output, scratch too, so that running out of it is TensorFlow's usual error.
#include "attention_operations.h"
#include "convolution_operations.h"
#include "dropout_operation.h"
#include "layer_normalization_operations.h"
#include "normalization_operations.h"
#include "recurrent_operations.h"

__attribute__((constructor)) static void define_operations(void) {
    choose_instructions();
    if (!find_tensorflow()) return;
    define_recurrent();
    define_dropout();
    define_normalization();
    define_convolution();
    define_attention();
    define_layer_normalization();
}
