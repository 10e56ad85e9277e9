// The attention ops. workbench/graph/ops/ describes their arguments.
#include "operators/decoding.h"
#include "operators/dense.h"
#include "torch/chain.h"

namespace wb {
namespace {

// The heads of the queries, the keys or the values.
struct HeadSpec {
  int64_t count, head_size;
  int64_t first_column;  // used if the tensor is [batch][positions][width]

  bool fits_in_width(int64_t width) const {
    return first_column >= 0 && first_column + count * head_size <= width;
  }
};

struct HeadLayout {
  HeadSpec queries, keys, values;
};

HeadLayout parse_head_layout(const Sizes& values) {
  WB_REQUIRE(values.size() == 7 && *std::min_element(values.begin(), values.begin() + 4) > 0 &&
                 values[0] % values[1] == 0,
             "layout must be 2 positive head counts, the first a multiple of the second, 2 "
             "positive head sizes and 3 first columns, got ",
             values, ".");
  const int64_t query_head_count = values[0], kv_head_count = values[1];
  const int64_t key_size = values[2], value_size = values[3];
  return {{query_head_count, key_size, values[4]},
          {kv_head_count, key_size, values[5]},
          {kv_head_count, value_size, values[6]}};
}

// Where one layer's keys and values start along the first axis of the KV cache.
struct CacheOffsets {
  int64_t keys, values;
};

CacheOffsets parse_cache_offsets(const Sizes& values) {
  WB_REQUIRE(values.size() == 2, "cache_offsets must have 2 elements, got ", values, ".");
  return {values[0], values[1]};
}

// x is [batch][heads][positions][head_size], or [batch][positions][width] with the heads in
// consecutive columns.
HeadsView<float> view_heads(Tensor& x, int64_t batch, const HeadSpec& spec, const char* name) {
  if (x.stride(x.dim() - 1) != 1) x = to_contiguous(x);
  const auto sizes = x.sizes(), strides = x.strides();
  const float* data = get_data<const float>(x);
  const auto [count, head_size, first_column] = spec;
  if (sizes.size() == 3 && sizes[0] == batch && spec.fits_in_width(sizes[2]))
    return {data + first_column, strides[0], head_size, strides[1], count, sizes[1], head_size};
  WB_REQUIRE(sizes.size() == 4 && sizes[0] == batch && sizes[1] == count && sizes[3] == head_size,
             name, " must have batch size ", batch, " and ", count, " heads of size ", head_size,
             " from column ", first_column, ", got shape ", get_sizes(x), ".");
  return {data, strides[0], strides[1], strides[2], count, sizes[2], head_size};
}

template <class T>
HeadsView<T> view_mask(Tensor& mask, const AttentionArgs& args, int64_t key_count) {
  const int64_t expected_sizes[] = {args.batch, args.queries.count, args.queries.positions};
  const int64_t rank = mask.dim();
  WB_REQUIRE(rank >= 1 && rank <= 4 && mask.size(rank - 1) == key_count,
             "mask must have 1 to 4 axes, the last of size ", key_count, ", got shape ",
             get_sizes(mask), ".");
  if (mask.stride(rank - 1) != 1) mask = to_contiguous(mask);
  int64_t strides[3] = {};
  for (int64_t axis = 4 - rank; axis < 3; ++axis) {
    const int64_t mask_axis = axis - (4 - rank);
    WB_REQUIRE(mask.size(mask_axis) == 1 || mask.size(mask_axis) == expected_sizes[axis],
               "mask does not broadcast: axis ", mask_axis, " must have size 1 or ",
               expected_sizes[axis], ", got shape ", get_sizes(mask), ".");
    strides[axis] = mask.size(mask_axis) == 1 ? 0 : mask.stride(mask_axis);
  }
  return {static_cast<const T*>(mask.data_ptr()), strides[0], strides[1], strides[2], 0, 0, 0};
}

// Sets the mask of `args`, which covers `key_count` keys.
void bind_mask(AttentionArgs& args, OptionalTensor& mask, int64_t key_count) {
  WB_REQUIRE(args.keys.positions == args.values.positions && args.keys.positions > 0,
             "Attention needs at least one key and one value per key, got ", args.keys.positions,
             " keys and ", args.values.positions, " values.");
  if (mask && has_dtype<float>(*mask)) {
    args.additive_mask = view_mask<float>(*mask, args, key_count);
  } else if (mask) {
    WB_REQUIRE(has_dtype<bool>(*mask), "mask must be bool or float32, got ", get_dtype_name(*mask),
               ".");
    args.boolean_mask = view_mask<uint8_t>(*mask, args, key_count);
  }
}

Tensor allocate_attention_output(const AttentionArgs& args) {
  return allocate_tensor<float>(
      {args.batch, args.queries.positions, args.queries.count * args.values.head_size});
}

AttentionArgs make_attention_args(Tensor& q, Tensor& k, Tensor& v, const HeadLayout& layout,
                                  double scale, bool causal) {
  const int64_t batch = q.size(0);
  return {batch,
          view_heads(q, batch, layout.queries, "q"),
          view_heads(k, batch, layout.keys, "k"),
          view_heads(v, batch, layout.values, "v"),
          {},
          {},
          float(scale),
          causal};
}

// `table` is [batch or 1][positions][width].
HeadsView<float> view_rope_table(OptionalTensor& table, const AttentionArgs& args) {
  if (!table) return {};
  const Sizes sizes = get_sizes(*table);
  WB_REQUIRE(sizes.size() == 3 && (sizes[0] == 1 || sizes[0] == args.batch) &&
                 sizes[1] == args.queries.positions && sizes[2] % 2 == 0 &&
                 sizes[2] <= args.keys.head_size,
             "cosines and sines must have shape [1 or ", args.batch, ", ", args.queries.positions,
             ", an even width of at most ", args.keys.head_size, "], got ", sizes, ".");
  const float* data = get_data<const float>(*table = to_contiguous(std::move(*table)));
  return {data, sizes[0] == 1 ? 0 : sizes[1] * sizes[2], 0, sizes[2], 1, sizes[1], sizes[2]};
}

// `kv_cache` is [features of all layers][batch][capacity]. `length` includes the new tokens.
KeyValueCache view_kv_cache(const Tensor& kv_cache, CacheOffsets offsets, int64_t length,
                            const AttentionArgs& args) {
  const Sizes sizes = get_sizes(kv_cache);
  WB_REQUIRE(sizes.size() == 3 && kv_cache.is_contiguous() && sizes[1] == args.batch &&
                 sizes[2] % kPanelColumns == 0,
             "kv_cache must be contiguous with shape [features, ", args.batch, ", a multiple of ",
             kPanelColumns, "], got ", sizes, ".");
  const int64_t feature_count = sizes[0], capacity = sizes[2];
  const int64_t new_token_count = args.keys.positions;
  WB_REQUIRE(args.values.head_size % kPanelColumns == 0,
             "The head size of v must be a multiple of ", kPanelColumns, ", got ",
             args.values.head_size, ".");
  WB_REQUIRE(
      new_token_count == args.queries.positions && new_token_count <= length && length <= capacity,
      "Expected query count == new key count <= attention_mask length <= cache capacity, got ",
      args.queries.positions, ", ", new_token_count, ", ", length, " and ", capacity, ".");
  const auto get_region = [&](int64_t offset, const HeadsView<float>& heads) {
    const int64_t width = heads.count * heads.head_size;
    WB_REQUIRE(offset >= 0 && offset + width <= feature_count, "A cache offset must be from 0 to ",
               feature_count - width, ", got ", offset, ".");
    return get_data<float>(kv_cache) + offset * args.batch * capacity;
  };
  return {get_region(offsets.keys, args.keys), get_region(offsets.values, args.values), capacity,
          length};
}

Tensor attention_op(Tensor q, Tensor k, Tensor v, OptionalTensor mask, Sizes layout, double scale,
                    bool causal) {
  AttentionArgs args = make_attention_args(q, k, v, parse_head_layout(layout), scale, causal);
  bind_mask(args, mask, args.keys.positions);
  Tensor out = allocate_attention_output(args);
  run_attention(*select_best_engine().vector_kernels, args, get_data<float>(out));
  return out;
}

Tensor self_attention_op(Tensor x, std::vector<Tensor> packed, OptionalTensor norm_weight,
                         OptionalTensor norm_bias, double epsilon, bool subtract_mean,
                         bool has_norm, OptionalTensor mask, Sizes layout_values, double scale,
                         bool causal) {
  const HeadLayout layout = parse_head_layout(layout_values);
  WB_REQUIRE(x.dim() == 3, "x must have shape (batch, positions, features), got ", get_sizes(x),
             ".");
  const auto sizes = x.sizes();
  const int64_t batch = sizes[0], positions = sizes[1], feature_count = sizes[2];
  const NormParams norm = parse_norm(norm_weight, norm_bias, epsilon, subtract_mean, feature_count);
  std::vector<PackedWeights> layers;
  int64_t width = 0;
  for (const Tensor& buffer : packed) {
    layers.push_back(view_linear_weights(buffer, feature_count, kAnyOutputCount));
    width += layers.back().n;
  }
  const auto describe_heads = [&](const HeadSpec& spec) {
    WB_REQUIRE(spec.fits_in_width(width), spec.count, " heads of size ", spec.head_size,
               " from column ", spec.first_column, " lie outside the ", width,
               " projected columns.");
    return HeadsView<float>{nullptr, 0, 0, 0, spec.count, positions, spec.head_size};
  };
  AttentionArgs args{batch,
                     describe_heads(layout.queries),
                     describe_heads(layout.keys),
                     describe_heads(layout.values),
                     {},
                     {},
                     float(scale),
                     causal};
  bind_mask(args, mask, positions);
  Tensor out = allocate_attention_output(args);
  x = to_contiguous(std::move(x));
  const QkvColumns columns{layout.queries.first_column, layout.keys.first_column,
                           layout.values.first_column};
  if (batch)
    run_self_attention(layers, has_norm ? &norm : nullptr,
                       {get_data<const float>(x), feature_count}, args, columns,
                       get_data<float>(out));
  return out;
}

// Only the shape of `attention_mask` is read: its second axis is the sequence length.
Tensor cached_attention_op(Tensor q, Tensor k, Tensor v, OptionalTensor cosines,
                           OptionalTensor sines, Tensor kv_cache, Tensor attention_mask,
                           Sizes cache_offsets, OptionalTensor mask, Sizes layout, double scale) {
  AttentionArgs args = make_attention_args(q, k, v, parse_head_layout(layout), scale, false);
  const RopeTables rope{view_rope_table(cosines, args), view_rope_table(sines, args)};
  WB_REQUIRE(rope.cosines.head_size == rope.sines.head_size,
             "cosines and sines must have the same width, got ", rope.cosines.head_size, " and ",
             rope.sines.head_size, ".");
  const KeyValueCache cache =
      view_kv_cache(kv_cache, parse_cache_offsets(cache_offsets), attention_mask.size(1), args);
  bind_mask(args, mask, cache.length);
  Tensor out = allocate_attention_output(args);
  run_cached_attention(*select_best_engine().vector_kernels, args, rope, cache,
                       get_data<float>(out));
  return out;
}

const ChainRegistration kAttention("attention", run_chain_step<attention_op>),
    kSelfAttention("self_attention", run_chain_step<self_attention_op>),
    kCachedAttention("cached_attention", run_chain_step<cached_attention_op>);

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(workbench, m) {
  m.def(
      "attention(Tensor q, Tensor k, Tensor v, Tensor? mask, int[] layout, float scale, "
      "bool causal) -> Tensor");
  m.def(
      "self_attention(Tensor x, Tensor[] packed, Tensor? gain, Tensor? shift, float epsilon, "
      "bool centred, bool normed, Tensor? mask, int[] layout, float scale, bool causal) -> Tensor");
  m.def(
      "cached_attention(Tensor q, Tensor k, Tensor v, Tensor? cosines, Tensor? sines, "
      "Tensor kv_cache, Tensor attention_mask, int[] cache_offsets, Tensor? mask, int[] layout, "
      "float scale) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(workbench, CPU, m) {
  m.impl("attention", TORCH_BOX(&attention_op));
  m.impl("self_attention", TORCH_BOX(&self_attention_op));
  m.impl("cached_attention", TORCH_BOX(&cached_attention_op));
}

}  // namespace wb
