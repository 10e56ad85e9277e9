// Max and average pooling on quantized, channels-last images.
#pragma once

#include "operators/elementwise.h"
#include "operators/im2col.h"

namespace wb {

// The output has the qparams of x.
void run_max_pool(const VectorKernels& kernels, const Window&, const ImageOperand& x,
                  Images<void> out);

// Padding counts as zeros. The output may be float, or quantized with any qparams.
void run_average_pool(const VectorKernels& kernels, const Window&, const ImageOperand& x,
                      const ImageOperand& out);

}  // namespace wb
