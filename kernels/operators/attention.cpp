#include "operators/attention.h"

#include <cstring>

#include "runtime/buffer.h"
#include "runtime/threading.h"

namespace wb {
namespace {

constexpr int64_t kQueryBlock = 24;  // so that a block's scores stay in the L1 cache
constexpr int64_t kKeyBlock = 256;   // so that a block's values stay in the L1 cache

// Returns the key count without the trailing masked keys.
int64_t trim_masked_keys(const uint8_t* boolean_mask, int64_t count) {
  for (uint64_t word = 0; count >= 8 && (std::memcpy(&word, boolean_mask + count - 8, 8), !word);)
    count -= 8;
  while (count > 0 && !boolean_mask[count - 1]) --count;
  return count;
}

class AttentionWorker {
 public:
  AttentionWorker(const VectorKernels& kernels, const AttentionArgs& args)
      : kernels_(kernels),
        args_(args),
        key_stride_(round_up(args.keys.positions, kPanelColumns) | kPanelColumns),
        value_stride_(round_up(args.values.head_size, kPanelColumns)),
        keys_(args.from_cache ? 0 : args.keys.head_size * key_stride_),
        values_(args.from_cache ? 0 : args.keys.positions * value_stride_),
        scores_(std::min(kQueryBlock, args.queries.positions) * key_stride_),
        context_(std::min(kQueryBlock, args.queries.positions) * value_stride_) {
    if (args.from_cache) return;
    // Padding lanes are multiplied too, and uninitialized subnormals in them would be slow.
    if (args.keys.positions % kPanelColumns)
      std::fill_n(keys_.data(), args.keys.head_size * key_stride_, 0.f);
    if (args.values.head_size % kPanelColumns)
      std::fill_n(values_.data(), args.keys.positions * value_stride_, 0.f);
  }

  void run_head(int64_t sample, int64_t head, Span queries, Matrix<float> out) {
    load_keys(sample, head / (args_.queries.count / args_.keys.count));
    for (int64_t first_query = queries.begin; first_query < queries.end; first_query += kQueryBlock)
      run_block(sample, head, {first_query, std::min(first_query + kQueryBlock, queries.end)},
                out.at(first_query));
  }

 private:
  void load_keys(int64_t sample, int64_t head) {
    if (sample * args_.keys.count + head == loaded_head_) return;
    loaded_head_ = sample * args_.keys.count + head;
    head_keys_ = args_.keys.at(sample, head);
    head_values_ = args_.values.at(sample, head);
    if (args_.from_cache) return;
    const Matrix<float> keys{keys_.data(), key_stride_}, values{values_.data(), value_stride_};
    kernels_.transpose_matrix(head_keys_, {args_.keys.positions, args_.keys.head_size}, keys);
    kernels_.scale_rows(head_values_, {args_.keys.positions, args_.values.head_size}, nullptr,
                        values);
    head_keys_ = keys;
    head_values_ = values;
  }

  void run_block(int64_t sample, int64_t head, Span queries, Matrix<float> out) const {
    const int64_t row_count = queries.size();
    MaskRow masks[kQueryBlock] = {};
    int64_t key_counts[kQueryBlock], max_key_count = 1;
    for (int64_t r = 0; r < row_count; ++r) {
      const int64_t query = queries.begin + r;
      key_counts[r] =
          args_.causal ? std::min(query + 1, args_.keys.positions) : args_.keys.positions;
      if (args_.additive_mask.data)
        masks[r].additive_mask = args_.additive_mask.at(sample, head).at(query).data;
      if (args_.boolean_mask.data) {
        masks[r].boolean_mask = args_.boolean_mask.at(sample, head).at(query).data;
        key_counts[r] = trim_masked_keys(masks[r].boolean_mask, key_counts[r]);
      }
      max_key_count = std::max(max_key_count, key_counts[r]);
    }

    const Matrix<float> scores{scores_.data(), key_stride_};
    const Matrix<float> context{context_.data(), value_stride_};
    kernels_.compute_float_gemm(args_.queries.at(sample, head).at(queries.begin), head_keys_,
                                {row_count, max_key_count}, args_.keys.head_size, false, scores);
    float inverse_sums[kQueryBlock];
    for (int64_t r = 0; r < row_count; ++r) {
      float* row = scores.at(r).data;
      inverse_sums[r] = kernels_.compute_softmax(row, key_counts[r], args_.scale, masks[r]);
      std::fill(row + key_counts[r], row + max_key_count, 0.f);
    }
    for (int64_t first_key = 0; first_key < max_key_count; first_key += kKeyBlock)
      kernels_.compute_float_gemm(
          scores.at(0, first_key), head_values_.at(first_key), {row_count, args_.values.head_size},
          std::min(kKeyBlock, max_key_count - first_key), first_key > 0, context);
    kernels_.scale_rows(context, {row_count, args_.values.head_size}, inverse_sums, out);
  }

  const VectorKernels& kernels_;
  const AttentionArgs& args_;
  const int64_t key_stride_, value_stride_;
  const Buffer<float> keys_, values_, scores_, context_;
  Matrix<const float> head_keys_{}, head_values_{};  // of loaded_head_
  int64_t loaded_head_ = -1;
};

// With one query per head, the query heads that share a key head become the queries of one head, so
// that its keys are read once.
AttentionArgs fold_groups_into_queries(AttentionArgs args) {
  const int64_t group_size = args.queries.count / args.keys.count;
  const auto fold_group = [&](auto& heads) {
    heads.position_stride = heads.head_stride;
    heads.head_stride *= group_size;
  };
  fold_group(args.queries);
  fold_group(args.boolean_mask);
  fold_group(args.additive_mask);
  args.queries.count = args.keys.count;
  args.queries.positions = group_size;
  return args;
}

}  // namespace

void run_attention(const VectorKernels& kernels, const AttentionArgs& original_args, float* out) {
  const bool is_single_query = original_args.queries.positions == 1 && !original_args.causal;
  const AttentionArgs args =
      is_single_query ? fold_groups_into_queries(original_args) : original_args;
  const int64_t head_count = args.queries.count, query_count = args.queries.positions;
  const int64_t head_size = args.values.head_size;
  const int64_t total_head_count = args.batch * head_count;
  const int64_t head_stride = is_single_query ? query_count * head_size : head_size;
  const int64_t stride = is_single_query ? head_size : head_count * head_size;
  if (total_head_count * query_count == 0) return;
  // If the heads do not divide evenly among the threads, partition their queries too.
  const int64_t thread_count = SerialScope::get_available_threads();
  const int64_t query_partitions =
      !is_single_query && total_head_count % thread_count && total_head_count < 8 * thread_count
          ? thread_count
          : 1;
  const int64_t cycles =
      (query_count / query_partitions + 8) *
      (args.keys.positions * (args.keys.head_size + args.values.head_size) / 24 + 60);
  parallel_for(total_head_count * query_partitions, cycles, [&](Span tasks) {
    AttentionWorker worker(kernels, args);
    for (int64_t task = tasks.begin; task < tasks.end; ++task) {
      const int64_t sample = task / query_partitions / head_count;
      const int64_t head = task / query_partitions % head_count;
      worker.run_head(
          sample, head,
          Span{0, query_count}.get_partition(task % query_partitions, query_partitions),
          {out + sample * query_count * head_count * head_size + head * head_stride, stride});
    }
  });
}

}  // namespace wb
