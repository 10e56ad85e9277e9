// The contract of the vector kernels: all SIMD work other than the integer GEMM. They are written
// once, in microkernels/vector/, and compiled for each vector width. Those that determine a
// quantized layer's output give the same bits at every width. None allocates or starts a thread.
#pragma once

#include "microkernels/microkernel.h"

namespace wb {

constexpr float kMinScale = 1e-30f;

// Always includes 0.
struct ValueRange {
  float min_value = 0, max_value = 0;
  bool is_finite = true;
};

// A non-owning row-major view. `stride` is in elements.
template <class T>
struct Matrix {
  T* data;
  int64_t stride;

  // Always inlined, so that the linker cannot share a copy between instruction sets.
  WB_INLINE Matrix at(int64_t row, int64_t column = 0) const {
    return {data + row * stride + column, stride};
  }
  WB_INLINE operator Matrix<const T>() const { return {data, stride}; }
};

struct Shape {
  int64_t rows, columns;
};

// out[r][c] = float(accumulators[r][c] - row_zero_points[r] * weight_sums[c]
//                   - row_sums[r] * zero_points[c]) * (row_scales[r] * scales[c]) + bias[c]
// The per-column arrays must be readable to the end of the panel.
struct GemmEpilogueParams {
  const float* row_scales;
  const int32_t *row_zero_points, *row_sums;
  const float *scales, *bias;
  const int32_t* weight_sums;
  const int32_t* zero_points;  // null for symmetric weights; row_sums is then unused
};

// A range along k of 8-bit or 4-bit weights, in up to kPanelsPerStrip panels, with one scale per
// column. Each weight is made unsigned and converted to float at its bit offset in its 32-bit word.
// The result therefore has an additive offset, which `input_sums` cancels, and a power-of-two
// factor, by which the caller must divide the corresponding input.
struct WeightBlock {
  const int8_t* weights;
  int64_t panel_stride, k;  // k is a multiple of 16
  int panel_count, bits;
  const float* scales;
  const int32_t* zero_points;  // or null
  const float* input_sums;     // for each row, before the division by the power of two
};

// The exponent of that power of two for input `index`. The top weight of a word is first shifted
// down, off the sign bit.
WB_INLINE constexpr int get_weight_bit_offset(int bits, int64_t index) {
  return scalar_min(int(index % (32 / bits)), 32 / bits - 2) * bits;
}

constexpr int kMaxWeightOnlyRows = 4;

// Exported programs store these values. workbench/graph/ops/ uses the same order.
enum class ActivationKind {
  kPiecewiseLinear,
  kGelu,
  kGeluTanh,
  kSwish,
  kSigmoid,
  kTanh,
  kHardswish,
  kHardsigmoid
};

// kPiecewiseLinear multiplies negative values by `slope`, which is at most 1, and then clamps. That
// covers the identity, ReLU, leaky ReLU and ReLU6. kSwish is x * sigmoid(slope * x).
struct Activation {
  ActivationKind kind;
  float slope, min_value, max_value;
};

// Layer norm if `subtract_mean`, otherwise RMS norm. `weight` and `bias` may be null.
struct NormParams {
  const float *weight, *bias;
  float epsilon;
  bool subtract_mean;
};

// One query's attention mask. Either pointer may be null.
struct MaskRow {
  const uint8_t* boolean_mask;  // 0 excludes a key
  const float* additive_mask;
};

// A view of floats, quantized values or int32 accumulators, with its type known at run time.
struct TypedMatrix {
  enum DataType { kAbsent, kFloat32, kUint8, kInt32 } dtype;
  void* data;
  int64_t stride;
  bool broadcast_columns;  // each row holds one value, which applies to all columns

  WB_INLINE int64_t element_size() const { return dtype == kUint8 ? 1 : 4; }
  WB_INLINE TypedMatrix at(int64_t row, int64_t column) const {
    const int64_t offset =
        (row * stride + (broadcast_columns ? 0 : column)) * (dtype == kUint8 ? 1 : 4);
    return {dtype, data ? static_cast<char*>(data) + offset : nullptr, stride, broadcast_columns};
  }
};

// out = clamp(leaky_relu(a + b)), or the same of a * b if `multiply`. Each operand is its stored
// value * scale + bias, and int32 values first have `accumulator_offset` subtracted. A uint8 output
// is rounded, and then has `zero_point` added. If `per_column`, the arrays are indexed by column
// and readable to the end of a panel. Otherwise each holds kPanelColumns copies of one value.
struct ElementwiseParams {
  const float *a_scale, *a_bias, *b_scale, *b_bias, *output_min, *output_max;
  const int32_t* accumulator_offset;
  float slope;
  int32_t zero_point;
  bool multiply, per_column;
};

// The same operation from uint8 to uint8 in 16-bit fixed point, which doubles the lane count.
// Let x = (a - a_zero_point) * 2^7, y likewise for b, and p * q denote round(p q / 2^15).
// Before the clamp, a sum is (x * a_factor + y * b_factor) * output_factor,
// and a product is ((x * y) * a_factor) * output_factor.
// Unless `per_column`, each array holds kFixedPointColumns copies of one value.
struct FixedPointParams {
  const int16_t *a_factor, *b_factor, *output_factor, *output_min, *output_max;
  int16_t a_zero_point, b_zero_point, zero_point;
  bool multiply, per_column;
};
constexpr int kFixedPointColumns = 32;  // the minimum column count of the fixed-point kernel

enum Pooling : int64_t { kSum, kMean, kMax };

struct EmbeddingBags {
  const int64_t* indices;
  int64_t index_count;
  const int64_t* offsets;  // of each bag in `indices`; if null, each index is one bag
  int64_t bag_count;
  const float* per_sample_weights;  // one per index, or null
  int64_t padding_index;            // or -1
  Pooling pooling;
};

// An 8-bit embedding table with one scale per row.
struct EmbeddingTable {
  Matrix<const int8_t> weights;
  int64_t width;
  const float* scales;
  const int32_t* zero_points;  // or null
};

// A block of depthwise convolution outputs. Taps are processed in pairs: each entry of the
// indirection buffer is two input pixels, and each weight is two int16 values. An output and a tap
// pair read `scratch` at the sum of their offsets.
struct DepthwiseArgs {
  const uint8_t* const* indirection;  // [pixel_pair_count][2]
  const int32_t* output_offsets;      // per output: its first pixel pair, times kPanelColumns
  const int32_t* tap_offsets;         // per tap pair: the distance from that pair, in the same unit
  int64_t pixel_pair_count, output_count, tap_pair_count;
  Matrix<const int32_t> weights;  // [tap_pair_count][channels, padded to a panel]
  int32_t* scratch;               // [pixel_pair_count][kPanelColumns]
};
// `output_offsets` and the accumulator rows are padded to a multiple of this.
constexpr int kDepthwiseOutputTile = 8;

// In the first three kernels, `multiplier` is null or holds a factor for each column of x.
struct VectorKernels {
  // Extends `range` to include x * multiplier.
  void (*update_range)(Matrix<const float> x, Shape, const float* multiplier, ValueRange& range);
  // Quantizes x * multiplier to [0, quant_max]. Returns whether every value was finite.
  bool (*quantize_matrix)(Matrix<const float> x, Shape, const float* multiplier, float scale,
                          int32_t zero_point, int32_t quant_max, Matrix<uint8_t> out);
  // Computes each row's qparams, as choose_qparams does, and quantizes the row with them.
  void (*quantize_rows)(Matrix<const float> x, Shape, const float* multiplier, int32_t quant_max,
                        bool symmetric, Matrix<uint8_t> out, float* scales, int32_t* zero_points);
  void (*dequantize_accumulators)(Matrix<const int32_t> accumulators, Shape,
                                  const GemmEpilogueParams&, Matrix<float> out);
  // The shape is that of x.
  void (*transpose_matrix)(Matrix<const float> x, Shape, Matrix<float> out);

  // Overwrites accumulators[output][c], for c < channel_count, with channel first_channel + c.
  void (*accumulate_depthwise)(const DepthwiseArgs&, int64_t first_channel, int64_t channel_count,
                               Matrix<int32_t> accumulators);
  // Writes out[bag][width] for each bag in [begin, end). Does not support kMax.
  void (*sum_embedding_bags)(const EmbeddingTable&, const EmbeddingBags&, int64_t begin,
                             int64_t end, float* out);
  // out[i] += factor * (scale * (weights[i] - zero_point))
  void (*accumulate_int8_row)(const int8_t* weights, int64_t count, float scale, int32_t zero_point,
                              float factor, float* out);

  // out = a @ b, or out += a @ b if `accumulate`, as one chain of FMAs along k. The rows of b and
  // out must be accessible to the end of a panel.
  void (*compute_float_gemm)(Matrix<const float> a, Matrix<const float> b, Shape, int64_t k,
                             bool accumulate, Matrix<float> out);
  // Writes the weights to out[k][kStripColumns] as floats, in the form that WeightBlock describes.
  void (*unpack_weights)(const WeightBlock&, float* out);
  // Corrects and scales `products`, a GEMM with the output of unpack_weights, and adds the result
  // to out. Both are [row_count][kStripColumns].
  void (*accumulate_scaled)(const float* products, int64_t row_count, const WeightBlock&,
                            float* out);
  // The three kernels above fused, with the same bits, for at most kMaxWeightOnlyRows rows.
  void (*compute_weight_only_gemm)(Matrix<const float> x, int row_count, const WeightBlock&,
                                   float* out);

  // x = activation(x), times `gate` unless gate.data is null.
  void (*apply_activation)(Matrix<float> x, Shape, Activation, Matrix<const float> gate);
  // out = norm(x + addend). `addend` and the norm may each be null. out may alias x.
  void (*add_and_normalize)(const float* x, const float* addend, int64_t count, const NormParams*,
                            float* out);
  // Replaces `scores` by the softmax numerators of the masked scale * scores. Returns the
  // reciprocal of their sum, or 0 if every key is masked. `scores` must be writable to the end of a
  // panel.
  float (*compute_softmax)(float* scores, int64_t count, float scale, MaskRow);
  // out[r] = x[r] * factors[r], or a copy if `factors` is null.
  void (*scale_rows)(Matrix<const float> x, Shape, const float* factors, Matrix<float> out);

  // Returns whether every float that it quantized was finite.
  bool (*apply_elementwise)(const TypedMatrix& a, const TypedMatrix& b, Shape,
                            const ElementwiseParams&, const TypedMatrix& out);
  void (*apply_elementwise_fixed_point)(const TypedMatrix& a, const TypedMatrix& b, Shape,
                                        const FixedPointParams&, const TypedMatrix& out);
  // Rows shorter than 16 bytes are read and written as 16 bytes.
  void (*copy_rows)(Matrix<const uint8_t> x, Shape, Matrix<uint8_t> out);
  // out[c] = max over taps of pixels[tap][c]
  void (*max_pool_pixels)(const uint8_t* const* pixels, int64_t tap_count, int64_t channel_count,
                          uint8_t* out);
  // out[c] = sum over taps of pixels[tap][c]. out must be writable to the end of a panel.
  void (*sum_pixels)(const uint8_t* const* pixels, int64_t tap_count, int64_t channel_count,
                     int32_t* out);

  // One time step of one sample. The gates are in torch's order; h and c are updated in place.
  void (*update_lstm_state)(const float* input_gates, const float* hidden_gates,
                            int64_t hidden_size, float* h, float* c);
  void (*update_gru_state)(const float* input_gates, const float* hidden_gates, int64_t hidden_size,
                           float* h);
};

extern const VectorKernels kPortableVectorKernels, kAvx2VectorKernels, kAvx512VectorKernels,
    kNeonVectorKernels;

}  // namespace wb
