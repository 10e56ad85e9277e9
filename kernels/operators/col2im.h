#pragma once

#include "operators/im2col.h"

namespace wb {

// col2im, the second half of a transposed convolution. Each pixel of `taps` is [groups][window
// taps][output channels per group]. Each value is added to the pixel of `out` that the
// corresponding forward convolution would have read. The additions are in tap order, and `bias`, if
// not null, comes last.
void run_col2im(const VectorKernels&, const Window&, int64_t groups, Images<const float> taps,
                const float* bias, Images<float> out);

}  // namespace wb
