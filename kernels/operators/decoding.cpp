#include "operators/decoding.h"

#include <numeric>

#include "runtime/buffer.h"
#include "runtime/threading.h"

namespace wb {
namespace {

// out = x * cosines + (-second half, first half) * sines
void apply_rope(const RopeTables& rope, const HeadsView<float>& x, int64_t sample, int64_t head,
                Matrix<float> out) {
  const int64_t half = rope.cosines.data ? rope.cosines.head_size / 2 : 0;
  for (int64_t t = 0; t < x.positions; ++t) {
    const float* __restrict source = x.at(sample, head).at(t).data;
    float* __restrict destination = out.at(t).data;
    std::copy(source + 2 * half, source + x.head_size, destination + 2 * half);
    if (half == 0) continue;
    const float* cosine = rope.cosines.at(sample, 0).at(t).data;
    const float* sine = rope.sines.at(sample, 0).at(t).data;
    for (int64_t i = 0; i < half; ++i)
      destination[i] = source[i] * cosine[i] - source[half + i] * sine[i];
    for (int64_t i = half; i < 2 * half; ++i)
      destination[i] = source[i] * cosine[i] + source[i - half] * sine[i];
  }
}

}  // namespace

void run_cached_attention(const VectorKernels& kernels, AttentionArgs args, const RopeTables& rope,
                          const KeyValueCache& cache, float* out) {
  const HeadsView<float> q = args.queries, k = args.keys, v = args.values;
  const int64_t new_token_count = k.positions, past_length = cache.length - new_token_count;
  const int64_t group_size = q.count / k.count;
  const int64_t head_elements = new_token_count * q.head_size;
  const Buffer<float> queries(args.batch * q.count * head_elements);
  // Padding lanes are multiplied too, and uninitialized subnormals in them would be slow.
  const Span padding{std::max(cache.length, round_up(past_length, kPanelColumns)),
                     round_up(cache.length, kPanelColumns)};

  parallel_for(args.batch * k.count, head_elements * (group_size + 3) / 2, [&](Span heads) {
    const Buffer<float> rotated_keys(head_elements);
    for (int64_t i = heads.begin; i < heads.end; ++i) {
      const int64_t sample = i / k.count, head = i % k.count;
      for (int64_t g = 0; g < group_size; ++g)
        apply_rope(rope, q, sample, head * group_size + g,
                   {&queries[(i * group_size + g) * head_elements], q.head_size});
      apply_rope(rope, k, sample, head, {rotated_keys.data(), k.head_size});
      const Matrix<float> keys{cache.keys + i * k.head_size * cache.capacity, cache.capacity};
      kernels.transpose_matrix({rotated_keys.data(), k.head_size}, {new_token_count, k.head_size},
                               keys.at(0, past_length));
      for (int64_t row = 0; padding.size() > 0 && row < k.head_size; ++row)
        std::fill_n(keys.at(row, padding.begin).data, padding.size(), 0.f);
      kernels.scale_rows(
          v.at(sample, head), {new_token_count, v.head_size}, nullptr,
          {cache.values + (i * cache.capacity + past_length) * v.head_size, v.head_size});
    }
  });

  const auto view_cache = [&](const float* data, const HeadsView<float>& new_heads,
                              int64_t stride) {
    const int64_t head_stride = new_heads.head_size * cache.capacity;
    return HeadsView<float>{data,
                            new_heads.count * head_stride,
                            head_stride,
                            stride,
                            new_heads.count,
                            cache.length,
                            new_heads.head_size};
  };
  args.queries = {queries.data(), q.count * head_elements, head_elements, q.head_size,
                  q.count,        new_token_count,         q.head_size};
  args.keys = view_cache(cache.keys, k, cache.capacity);
  args.values = view_cache(cache.values, v, v.head_size);
  args.from_cache = true;
  run_attention(kernels, args, out);
}

float compute_dot_product(const float* a, const float* b, int64_t count) {
  float accumulators[kPanelColumns] = {};  // independent, so that the compiler can vectorize
  int64_t offset = 0;
  for (; offset + kPanelColumns <= count; offset += kPanelColumns)
    for (int i = 0; i < kPanelColumns; ++i) accumulators[i] += a[offset + i] * b[offset + i];
  return std::inner_product(a + offset, a + count, b + offset,
                            std::accumulate(accumulators, accumulators + kPanelColumns, 0.f));
}

void rescore_logits(const OutputHead& head, const float* x, float logit_offset, float error_scale,
                    float margin, float* logits) {
  const auto compute_float_logit = [&](int64_t row) {
    return compute_dot_product(head.weight.at(row).data, x, head.shape.columns) +
           (head.bias ? head.bias[row] : 0);
  };
  const int64_t count = head.shape.rows;
  const float threshold =
      compute_float_logit(std::max_element(logits, logits + count) - logits) - margin;
  parallel_for(count, 2, [&](Span rows) {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      logits[row] += logit_offset;
      if (logits[row] + head.error_bounds[row] * error_scale >= threshold)
        logits[row] = compute_float_logit(row);
    }
  });
}

}  // namespace wb
