#include "operators/dense.h"

#include "operators/elementwise_stage.h"

namespace wb {
namespace {

// With enough rows, each thread runs all stages on its own rows, one cache-sized block at a time.
// With fewer, each stage is parallelized separately. make_block_function(capacity) returns a
// function that processes a span of up to `capacity` rows.
template <class MakeBlockFunction>
void for_each_row_block(int64_t row_count, int64_t row_floats, bool has_independent_rows,
                        const MakeBlockFunction& make_block_function) {
  if (row_count == 0) return;
  const int64_t thread_count = SerialScope::get_available_threads();
  if (!has_independent_rows || row_count < kMinRowsPerThread * thread_count)
    return make_block_function(row_count)(Span{0, row_count});
  constexpr int64_t kMaxCachedFloats = 200 << 10, kRowMultiple = 12;
  const int64_t max_block_rows = std::clamp<int64_t>(kMaxCachedFloats / row_floats, 64, 128);
  parallel_for(thread_count, INT32_MAX, [&](Span tasks) {
    const SerialScope serial_scope;
    const Span thread_rows{row_count * tasks.begin / thread_count,
                           row_count * tasks.end / thread_count};
    const int64_t block_rows = round_up(
        ceil_div(thread_rows.size(), ceil_div(thread_rows.size(), max_block_rows)), kRowMultiple);
    const auto run_block = make_block_function(block_rows);
    for (int64_t first_row = thread_rows.begin; first_row < thread_rows.end;
         first_row += block_rows)
      run_block(Span{first_row, std::min(first_row + block_rows, thread_rows.end)});
  });
}

// A per-tensor dynamic scale depends on all rows.
bool is_row_independent(const PackedWeights* w) { return !w || w->input_mode != kPerTensor; }

void add_and_normalize_rows(const VectorKernels& kernels, Matrix<const float> x,
                            const float* addend, int64_t row_count, const NormParams* norm,
                            Matrix<float> out) {
  const int64_t width = out.stride;
  parallel_for(row_count, width / 3 + 60, [&](Span rows) {
    for (int64_t r = rows.begin; r < rows.end; ++r)
      kernels.add_and_normalize(x.at(r).data, addend ? addend + r * width : nullptr, width, norm,
                                out.at(r).data);
  });
}

}  // namespace

void run_projections(const std::vector<LinearLayer>& layers, const NormParams* norm,
                     Matrix<const float> x, int64_t row_count) {
  if (!norm) return run_linear_layers(layers.data(), int64_t(layers.size()), x, row_count, nullptr);
  const PackedWeights& first_layer = *layers[0].w;
  const bool has_independent_rows =
      std::all_of(layers.begin(), layers.end(),
                  [](const LinearLayer& layer) { return is_row_independent(layer.w); });
  for_each_row_block(row_count, first_layer.k, has_independent_rows, [&](int64_t capacity) {
    return [&, normalized = Buffer<float>(capacity * first_layer.k)](Span rows) {
      const Matrix<float> input{normalized.data(), first_layer.k};
      add_and_normalize_rows(*first_layer.engine.vector_kernels, x.at(rows.begin), nullptr,
                             rows.size(), norm, input);
      std::vector<LinearLayer> block_layers = layers;
      for (LinearLayer& layer : block_layers) layer.out = layer.out.at(rows.begin);
      run_linear_layers(block_layers.data(), int64_t(block_layers.size()), input, rows.size(),
                        nullptr);
    };
  });
}

void run_self_attention(const std::vector<PackedWeights>& layers, const NormParams* norm,
                        Matrix<const float> x, const AttentionArgs& args, QkvColumns columns,
                        float* out) {
  const int64_t positions = args.queries.positions;
  const int64_t out_width = args.queries.count * args.values.head_size;
  int64_t width = 0;
  for (const PackedWeights& w : layers) width += w.n;
  const int64_t stride = round_up(width, kPanelColumns) | kPanelColumns;

  const auto run_samples = [&](Span samples, int64_t max_chunk_size) {
    const Buffer<float> projected(max_chunk_size * positions * stride);
    std::vector<LinearLayer> projections;
    for (const PackedWeights& w : layers)
      projections.push_back({&w, projections.empty()
                                     ? Matrix<float>{projected.data(), stride}
                                     : projections.back().out.at(0, projections.back().w->n)});
    for_each_chunk(samples, max_chunk_size, [&](Span chunk) {
      run_projections(projections, norm, x.at(chunk.begin * positions), chunk.size() * positions);
      AttentionArgs chunk_args = slice_masks(args, chunk);
      const auto bind_heads = [&](HeadsView<float>& heads, int64_t column) {
        heads = {projected.data() + column,
                 positions * stride,
                 heads.head_size,
                 stride,
                 heads.count,
                 positions,
                 heads.head_size};
      };
      bind_heads(chunk_args.queries, columns.query);
      bind_heads(chunk_args.keys, columns.key);
      bind_heads(chunk_args.values, columns.value);
      run_attention(*layers[0].engine.vector_kernels, chunk_args,
                    out + chunk.begin * positions * out_width);
    });
  };

  const int64_t thread_count = get_thread_count();
  const bool is_balanced = args.batch % thread_count == 0 || args.batch >= 8 * thread_count;
  if (!is_balanced || args.batch * positions < kMinRowsPerThread * thread_count ||
      !std::all_of(layers.begin(), layers.end(),
                   [](const PackedWeights& w) { return is_row_independent(&w); }))
    return run_samples({0, args.batch}, args.batch);
  parallel_for(args.batch, INT32_MAX, [&](Span samples) {
    const SerialScope serial_scope;
    run_samples(samples, std::min(samples.size(), ceil_div(64, positions)));
  });
}

void run_dense_block(const VectorKernels& kernels, const DenseBlock& block, Matrix<const float> x,
                     int64_t row_count, Matrix<float> out) {
  const NormParams* input_norm = block.norm_first ? block.norm : nullptr;
  const NormParams* output_norm = block.norm_first ? nullptr : block.norm;
  // A stride of an odd number of cache lines avoids cache set conflicts between rows.
  const int64_t stride = block.up ? round_up(block.up->n, kPanelColumns) | kPanelColumns : 0;
  const int64_t row_floats = x.stride + out.stride + stride * (bool(block.down) + bool(block.gate));
  const bool has_independent_rows = is_row_independent(block.up) &&
                                    is_row_independent(block.gate) &&
                                    is_row_independent(block.down);

  for_each_row_block(row_count, row_floats, has_independent_rows, [&](int64_t capacity) {
    return [&, normalized = Buffer<float>(input_norm ? capacity * x.stride : 0),
            hidden = Buffer<float>(block.down ? capacity * stride : 0),
            gates = Buffer<float>(block.gate ? capacity * stride : 0)](Span rows) {
      const Matrix<float> result = out.at(rows.begin);
      Matrix<const float> current = x.at(rows.begin);
      if (input_norm) {
        add_and_normalize_rows(kernels, current, nullptr, rows.size(), input_norm,
                               {normalized.data(), x.stride});
        current = {normalized.data(), x.stride};
      }
      if (block.up) {
        const Matrix<float> up_output = block.down ? Matrix<float>{hidden.data(), stride} : result;
        const Matrix<float> gate_output{gates.data(), stride};
        const LinearLayer layers[] = {{block.gate, gate_output}, {block.up, up_output}};
        const auto activate_block = [&](Span block_rows, Span columns) {
          kernels.apply_activation(
              up_output.at(block_rows.begin, columns.begin), {block_rows.size(), columns.size()},
              block.activation,
              block.gate ? gate_output.at(block_rows.begin, columns.begin) : gate_output);
        };
        const bool has_activation = block.gate || !is_identity(block.activation);
        run_linear_layers(layers + !block.gate, 1 + bool(block.gate), current, rows.size(),
                          has_activation ? PostGemmCallback(std::cref(activate_block)) : nullptr);
        current = up_output;
      }
      if (block.down) {
        run_linear(*block.down, current, rows.size(), result);
        current = result;
      }
      const float* residual = block.residual ? block.residual + rows.begin * out.stride : nullptr;
      if (residual || output_norm || current.data != result.data)
        add_and_normalize_rows(kernels, current, residual, rows.size(), output_norm, result);
    };
  });
}

}  // namespace wb
