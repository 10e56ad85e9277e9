// Checks this CPU's vector kernels against the portable ones, at every width up to one strip. It
// does not link torch.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <deque>
#include <random>
#include <vector>

#include "guarded_array.h"
#include "runtime/engine.h"
#include "runtime/span.h"

using namespace wb;

// Generates the same random inputs for each set of kernels, and records the outputs.
class TestContext {
 public:
  TestContext(const VectorKernels& kernels, int64_t n)
      : kernels(kernels), n(n), padded_n(round_up(n, kPanelColumns)) {}

  template <class T>
  T* make_random(int64_t count, double min_value, double max_value) {
    T* data = reinterpret_cast<T*>(arrays_.emplace_back(count * sizeof(T)).begin());
    for (int64_t i = 0; i < count; ++i)
      data[i] = T(std::uniform_real_distribution<>(min_value, max_value)(random_));
    return data;
  }
  float* make_floats(int64_t count) { return make_random<float>(count, -4, 4); }
  uint8_t* make_bytes(int64_t count) { return make_random<uint8_t>(count, 0, 256); }
  int32_t* make_ints(int64_t count) { return make_random<int32_t>(count, -255, 256); }

  template <class T>
  void record_results(const T* data, int64_t count) {
    results.insert(results.end(), data, data + count);
  }

  const VectorKernels& kernels;
  const int64_t n, padded_n;
  std::vector<double> results;

 private:
  std::minstd_rand random_;
  std::deque<GuardedArray<char>> arrays_;
};

void check_quantize_matrix(TestContext& context) {
  float *x = context.make_floats(context.n), *multiplier = context.make_floats(context.n);
  uint8_t* out = context.make_bytes(context.n);
  for (float last_value : {1.5f, NAN, INFINITY}) {
    x[context.n - 1] = last_value;
    ValueRange range;
    context.kernels.update_range({x, 0}, {1, context.n}, multiplier, range);
    const bool is_finite = context.kernels.quantize_matrix({x, 0}, {1, context.n}, multiplier,
                                                           0.05f, 99, 255, {out, 0});
    context.results.insert(context.results.end(), {range.min_value, range.max_value,
                                                   1. * range.is_finite, 1. * is_finite});
    context.record_results(out, context.n);
  }
  for (int64_t i = 0; i < context.n; ++i) x[i] = float(i) - 9.5f;  // ties
  context.kernels.quantize_matrix({x, 0}, {1, context.n}, nullptr, 1, 128, 255, {out, 0});
  context.record_results(out, context.n);
}

void check_quantize_rows(TestContext& context) {
  const int64_t row_count = 1 + context.n % 11;
  float *x = context.make_floats(row_count * context.n), *scales = context.make_floats(row_count);
  if (context.n % 5 == 0) x[0] = NAN;
  uint8_t* out = context.make_bytes(row_count * context.n);
  int32_t* zero_points = context.make_ints(row_count);
  context.kernels.quantize_rows({x, context.n}, {row_count, context.n},
                                context.make_floats(context.n), 255, context.n % 3 == 0,
                                {out, context.n}, scales, zero_points);
  context.record_results(out, row_count * context.n);
  context.record_results(scales, row_count);
  context.record_results(zero_points, row_count);
}

void check_dequantization(TestContext& context) {
  float* out = context.make_floats(context.n);
  context.kernels.dequantize_accumulators(
      {context.make_random<int32_t>(context.padded_n, -2e9, 2e9), 0}, {1, context.n},
      {context.make_floats(1), context.make_ints(1), context.make_ints(1),
       context.make_floats(context.padded_n), context.make_floats(context.padded_n),
       context.make_ints(context.padded_n), context.make_ints(context.padded_n)},
      {out, 0});
  context.kernels.accumulate_int8_row(context.make_random<int8_t>(context.n, -128, 128), context.n,
                                      0.3f, -7, 1.7f, out);
  context.record_results(out, context.n);
}

void check_transpose_and_pooling(TestContext& context) {
  float* out = context.make_floats(9 * context.n);
  context.kernels.transpose_matrix({context.make_floats(9 * context.n), context.n}, {9, context.n},
                                   {out, 9});
  context.record_results(out, 9 * context.n);
  const uint8_t* pixels[] = {context.make_bytes(context.n), context.make_bytes(context.n),
                             context.make_bytes(context.n)};
  uint8_t* maxima = context.make_bytes(context.n);
  context.kernels.max_pool_pixels(pixels, 3, context.n, maxima);
  context.record_results(maxima, context.n);
  int32_t* accumulators = context.make_ints(context.padded_n);
  context.kernels.sum_pixels(pixels, 3, context.n, accumulators);
  context.record_results(accumulators, context.n);
}

void check_depthwise(TestContext& context) {
  const uint8_t* pixels[6];
  for (auto& pixel : pixels) pixel = context.make_bytes(context.n);
  const int32_t output_offsets[kDepthwiseOutputTile] = {0, kPanelColumns},
                tap_offsets[] = {0, kPanelColumns};
  const auto* weights =
      reinterpret_cast<int32_t*>(context.make_random<int16_t>(4 * context.padded_n, -255, 256));
  int32_t* accumulators = context.make_ints(kDepthwiseOutputTile * context.padded_n);
  context.kernels.accumulate_depthwise({pixels,
                                        output_offsets,
                                        tap_offsets,
                                        3,
                                        2,
                                        2,
                                        {weights, context.padded_n},
                                        context.make_ints(3 * kPanelColumns)},
                                       0, context.n, {accumulators, context.padded_n});
  context.record_results(accumulators, context.n);
  context.record_results(accumulators + context.padded_n, context.n);
}

void check_embedding_bags(TestContext& context) {
  const EmbeddingTable table{{context.make_random<int8_t>(3 * context.n, -128, 128), context.n},
                             context.n,
                             context.make_floats(3),
                             context.n % 3 ? context.make_ints(3) : nullptr};
  const int64_t indices[] = {2, 0, 1, 2}, offsets[] = {0, 3};
  float* out = context.make_floats(2 * context.n);
  for (const int64_t* bag_offsets : {offsets, static_cast<const int64_t*>(nullptr)}) {
    context.kernels.sum_embedding_bags(
        table, {indices, 4, bag_offsets, 2, context.make_floats(4), -1, kMean}, 0, 2, out);
    context.record_results(out, 2 * context.n);
  }
}

void check_float_gemms(TestContext& context) {
  const int row_count = 1 + context.n % kMaxWeightOnlyRows;
  const float* x = context.make_floats(7 * 32);
  float* out = context.make_floats(7 * kStripColumns);
  context.kernels.compute_float_gemm({x, 32},
                                     {context.make_floats(32 * kStripColumns), kStripColumns},
                                     {7, context.n}, 32, true, {out, kStripColumns});
  for (int r = 0; r < 7; ++r) context.record_results(out + r * kStripColumns, context.n);
  for (int bits : {4, 8}) {
    const WeightBlock block{context.make_random<int8_t>(32 * kStripColumns, -128, 128),
                            32 * kPanelColumns,
                            32,
                            kPanelsPerStrip,
                            bits,
                            context.make_floats(kStripColumns),
                            context.n % 3 ? context.make_ints(kStripColumns) : nullptr,
                            context.make_floats(row_count)};
    out = context.make_floats(row_count * kStripColumns);
    float* unpacked = context.make_floats(32 * kStripColumns);
    context.kernels.unpack_weights(block, unpacked);
    context.record_results(unpacked, 32 * kStripColumns);
    context.kernels.accumulate_scaled(context.make_floats(row_count * kStripColumns), row_count,
                                      block, out);
    context.kernels.compute_weight_only_gemm({x, 32}, row_count, block, out);
    context.record_results(out, row_count * kStripColumns);
  }
}

void check_fixed_point(TestContext& context) {
  const int64_t n = kFixedPointColumns + context.n;
  const auto make_factors = [&] { return context.make_random<int16_t>(n, -32767, 32768); };
  const TypedMatrix a{TypedMatrix::kUint8, context.make_bytes(n), 0, false},
      b{TypedMatrix::kUint8, context.make_bytes(n), 0, context.n < 9};
  uint8_t* out = context.make_bytes(n);
  const FixedPointParams params{make_factors(),
                                make_factors(),
                                context.make_random<int16_t>(n, 0, 300),
                                context.make_random<int16_t>(n, -100, 0),
                                context.make_random<int16_t>(n, 0, 156),
                                3,
                                250,
                                100,
                                context.n % 2 == 0,
                                true};
  context.kernels.apply_elementwise_fixed_point(a, b, {1, n}, params,
                                                {TypedMatrix::kUint8, out, 0, false});
  context.record_results(out, n);
}

void check_activations(TestContext& context) {
  for (int kind = 0; kind <= int(ActivationKind::kHardsigmoid); ++kind) {
    float* x = context.make_floats(context.n);
    x[context.n / 2] = NAN;
    context.kernels.apply_activation({x, 0}, {1, context.n}, {ActivationKind(kind), 0.2f, -0.5f, 3},
                                     {context.make_floats(context.n), 0});
    context.record_results(x, context.n);
  }
}

void check_norm_and_softmax(TestContext& context) {
  const NormParams norm{context.make_floats(context.n), context.make_floats(context.n), 1e-5f,
                        true};
  float *x = context.make_floats(context.n), *scores = context.make_floats(context.padded_n);
  context.kernels.add_and_normalize(x, context.make_floats(context.n), context.n, &norm, x);
  context.record_results(x, context.n);
  context.results.push_back(context.kernels.compute_softmax(
      scores, context.n, 0.7f, {context.make_random<uint8_t>(context.n, 0, 2), nullptr}));
  context.record_results(scores, context.n);
}

int main() {
  const struct {
    const char* name;
    void (*run)(TestContext&);
    double tolerance;
  } checks[] = {{"quantize_matrix", check_quantize_matrix, 0},
                {"quantize_rows", check_quantize_rows, 0},
                {"dequantization", check_dequantization, 0},
                {"transpose_and_pooling", check_transpose_and_pooling, 0},
                {"depthwise", check_depthwise, 0},
                {"embedding_bags", check_embedding_bags, 0},
                {"float_gemms", check_float_gemms, 0},
                {"fixed_point", check_fixed_point, 0},
                {"activations", check_activations, 2e-5},
                {"norm_and_softmax", check_norm_and_softmax, 2e-5}};
  const VectorKernels& best_kernels = *select_best_engine().vector_kernels;
  if (&best_kernels == &kPortableVectorKernels)
    return std::puts("no vector kernels for this CPU"), 1;
  int pass_count = 0, case_count = 0;
  for (const auto& check : checks) {
    for (int64_t n = 1; n <= kStripColumns; ++n, ++case_count) {
      TestContext actual(best_kernels, n), expected(kPortableVectorKernels, n);
      check.run(actual), check.run(expected);
      const auto is_close = [&](double x, double y) {
        return x == y || std::abs(x - y) <= check.tolerance || (std::isnan(x) && std::isnan(y));
      };
      if (std::equal(actual.results.begin(), actual.results.end(), expected.results.begin(),
                     is_close))
        ++pass_count;
      else
        std::printf("mismatch: %s at width %d\n", check.name, int(n));
    }
  }
  std::printf("%d of %d agree\n", pass_count, case_count);
  return pass_count != case_count;
}
