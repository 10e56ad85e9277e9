// Conversions between torch tensors and the operators' views. Only the stable ABI is used.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <string>
#include <vector>

#include "operators/images.h"

namespace wb {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using Sizes = std::vector<int64_t>;

template <class T>
int32_t get_dtype() {
  if constexpr (std::is_same_v<T, float>) return aoti_torch_dtype_float32();
  if constexpr (std::is_same_v<T, uint8_t>) return aoti_torch_dtype_uint8();
  if constexpr (std::is_same_v<T, int8_t>) return aoti_torch_dtype_int8();
  if constexpr (std::is_same_v<T, int32_t>) return aoti_torch_dtype_int32();
  if constexpr (std::is_same_v<T, bool>) return aoti_torch_dtype_bool();
  if constexpr (std::is_same_v<T, int64_t>) return aoti_torch_dtype_int64();
}

inline const char* get_dtype_name(const Tensor& tensor) {
  return torch::headeronly::toString(tensor.scalar_type());
}

template <class T>
bool has_dtype(const Tensor& tensor) {
  int32_t dtype;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor.get(), &dtype));
  return dtype == get_dtype<T>();
}

template <class T>
T* get_data(const Tensor& tensor) {
  using Element = std::remove_const_t<T>;
  WB_REQUIRE(
      has_dtype<Element>(tensor), "A workbench op got a tensor of the wrong dtype: expected ",
      torch::headeronly::toString(torch::headeronly::CppTypeToScalarType<Element>::value), ", got ",
      get_dtype_name(tensor), ". Activations are float32, indices int64 and packed weights uint8.");
  return static_cast<T*>(tensor.data_ptr());
}

inline Sizes get_sizes(const Tensor& tensor) {
  const auto sizes = tensor.sizes();
  return {sizes.begin(), sizes.end()};
}

inline Tensor to_contiguous(Tensor tensor) {
  return tensor.is_contiguous() ? std::move(tensor) : torch::stable::contiguous(tensor);
}

inline Sizes compute_strides(const Sizes& sizes, bool channels_last) {
  if (channels_last) return {sizes[1] * sizes[2] * sizes[3], 1, sizes[1] * sizes[3], sizes[1]};
  Sizes strides(sizes.size(), 1);
  for (size_t i = sizes.size(); i-- > 1;)
    strides[i - 1] = strides[i] * std::max<int64_t>(sizes[i], 1);
  return strides;
}

template <class T>
Tensor allocate_tensor(const Sizes& sizes, bool channels_last = false) {
  AtenTensorHandle handle;
  TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(
      int64_t(sizes.size()), sizes.data(), compute_strides(sizes, channels_last).data(),
      get_dtype<T>(), aoti_torch_device_type_cpu(), 0, &handle));
  return Tensor(handle);
}

inline const uint8_t* get_packed_bytes(const Tensor& packed) {
  WB_REQUIRE(packed.is_contiguous(), "A packed buffer must be contiguous, got stride ",
             packed.stride(0), ".");
  return get_data<const uint8_t>(packed);
}

inline PackedWeights view_packed_weights(const Tensor& packed, PackedLayout layout = kPanelLayout) {
  return {get_packed_bytes(packed), packed.numel(), layout};
}

inline bool is_channels_last(const Tensor& tensor) {
  const Sizes sizes = get_sizes(tensor), expected_strides = compute_strides(sizes, true);
  const auto strides = tensor.strides();
  for (size_t i = 0; i < 4; ++i)
    if (sizes[i] != 1 && strides[i] != expected_strides[i]) return false;
  return true;
}

inline ImageShape get_image_shape(const Tensor& tensor) {
  const auto sizes = tensor.sizes();
  WB_REQUIRE(sizes.size() == 4,
             "Expected a batch of images (batch, channels, height, width), got shape ",
             get_sizes(tensor), ".");
  return {sizes[0], sizes[1], sizes[2], sizes[3]};
}

inline Tensor to_memory_format(Tensor tensor, bool channels_last) {
  get_image_shape(tensor);  // checks the rank
  if (!channels_last) return to_contiguous(std::move(tensor));
  if (is_channels_last(tensor)) return tensor;
  return torch::stable::contiguous(tensor, torch::headeronly::MemoryFormat::ChannelsLast);
}

// Replaces `tensor` by a contiguous copy if it is neither contiguous nor channels-last.
template <class T>
Images<T> view_images(Tensor& tensor) {
  const ImageShape shape = get_image_shape(tensor);
  const bool channels_last = is_channels_last(tensor);
  if (!channels_last) tensor = to_contiguous(tensor);
  return {get_data<T>(tensor), shape, channels_last};
}

}  // namespace wb
