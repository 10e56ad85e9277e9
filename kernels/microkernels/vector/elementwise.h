// The elementwise kernel of fused convolutional networks, and byte copy and pooling kernels.
#pragma once

#include <cstring>

#include "microkernels/vector/quantize.h"

namespace wb {
namespace {

template <int DataType>
WB_INLINE FloatVector load_as_floats(const void* data, int64_t offset, int lane_count,
                                     Int32Vector accumulator_offset) {
  if constexpr (DataType == TypedMatrix::kFloat32)
    return load(static_cast<const float*>(data) + offset, lane_count);
  if constexpr (DataType == TypedMatrix::kUint8)
    return to_floats(load_bytes(static_cast<const uint8_t*>(data) + offset, lane_count));
  return to_floats(load(static_cast<const int32_t*>(data) + offset) - accumulator_offset);
}

template <int DataType>
WB_INLINE FloatVector splat_as_floats(const void* data, int64_t offset) {
  if constexpr (DataType == TypedMatrix::kFloat32)
    return splat(static_cast<const float*>(data)[offset]);
  return splat(float(static_cast<const uint8_t*>(data)[offset]));
}

// Columns are the outer loop, so that their constants stay in registers.
template <int AType, int BType, bool BroadcastColumns, bool Multiply, bool Leaky,
          bool QuantizeOutput>
bool apply_elementwise_specialized(const TypedMatrix& a_matrix, const TypedMatrix& b_matrix,
                                   Shape shape, const ElementwiseParams& params,
                                   const TypedMatrix& out_matrix) {
  // Copied to locals, because a byte store may alias anything that is reached through a reference.
  void *const a = a_matrix.data, *const b = b_matrix.data, *const out = out_matrix.data;
  const int64_t a_stride = a_matrix.stride, b_stride = b_matrix.stride;
  const int64_t out_stride = out_matrix.stride;
  FiniteCheck check;
  const FloatVector slope = splat(params.slope);
  const Int32Vector zero_point = splat(params.zero_point);
  for_each_vector(shape.columns, [&](int64_t i, int lane_count) WB_INLINE_LAMBDA {
    const int64_t c = params.per_column ? i : 0;
    const FloatVector a_scale = load(params.a_scale + c), a_bias = load(params.a_bias + c);
    const FloatVector b_scale = load(params.b_scale + c), b_bias = load(params.b_bias + c);
    const FloatVector output_min = load(params.output_min + c);
    const FloatVector output_max = load(params.output_max + c);
    const Int32Vector accumulator_offset =
        AType == TypedMatrix::kInt32 ? load(params.accumulator_offset + c) : zero_point;
    for (int64_t r = 0; r < shape.rows; ++r) {
      FloatVector v =
          mul_add(load_as_floats<AType>(a, r * a_stride + i, lane_count, accumulator_offset),
                  a_scale, a_bias);
      if constexpr (BType != TypedMatrix::kAbsent) {
        const FloatVector b_value =
            BroadcastColumns ? splat_as_floats<BType>(b, r * b_stride)
                             : load_as_floats<BType>(b, r * b_stride + i, lane_count, zero_point);
        v = Multiply ? v * mul_add(b_value, b_scale, b_bias) : mul_add(b_value, b_scale, v);
      }
      if (QuantizeOutput && (AType == TypedMatrix::kFloat32 || BType == TypedMatrix::kFloat32))
        check.update(v);
      if (Leaky) v = maximum(v * slope, v);
      v = minimum(output_max, maximum(output_min, v));
      if (QuantizeOutput)
        store_bytes(static_cast<uint8_t*>(out) + r * out_stride + i, round_to_ints(v) + zero_point,
                    lane_count);
      else
        store(static_cast<float*>(out) + r * out_stride + i, v, lane_count);
    }
  });
  return check.is_all_finite();
}

// For an addition, a_bias must already include b_bias. Only b may have broadcast_columns set.
bool apply_elementwise(const TypedMatrix& a, const TypedMatrix& b, Shape shape,
                       const ElementwiseParams& params, const TypedMatrix& out) {
  bool is_finite = true;
  const auto dispatch_kernel = [&](auto b_dtype, auto broadcast_columns, auto multiply) {
    dispatch_constant<TypedMatrix::kInt32>(a.dtype, [&](auto a_dtype) {
      dispatch_bool(params.slope != 1 && params.slope != 0, [&](auto leaky) {
        dispatch_bool(out.dtype == TypedMatrix::kUint8, [&](auto quantize_output) {
          is_finite =
              apply_elementwise_specialized<decltype(a_dtype)::value, decltype(b_dtype)::value,
                                            decltype(broadcast_columns)::value,
                                            decltype(multiply)::value, decltype(leaky)::value,
                                            decltype(quantize_output)::value>(a, b, shape, params,
                                                                              out);
        });
      });
    });
  };
  if (b.dtype == TypedMatrix::kAbsent) {
    dispatch_kernel(Constant<TypedMatrix::kAbsent>{}, Constant<0>{}, Constant<0>{});
    return is_finite;
  }
  dispatch_constant<TypedMatrix::kUint8>(b.dtype, [&](auto b_dtype) {
    dispatch_bool(b.broadcast_columns, [&](auto broadcast_columns) {
      dispatch_bool(params.multiply,
                    [&](auto multiply) { dispatch_kernel(b_dtype, broadcast_columns, multiply); });
    });
  });
  return is_finite;
}

constexpr int64_t kVectorBytes = 4 * kLanes;

WB_INLINE Int32Vector load_raw(const uint8_t* p) {
  return load(reinterpret_cast<const int32_t*>(p));
}
WB_INLINE void store_raw(uint8_t* p, Int32Vector v) { store(reinterpret_cast<int32_t*>(p), v); }

// Calls body(offset) to cover `byte_count` >= Step bytes. The last step overlaps the previous one.
template <int64_t Step, class Body>
WB_INLINE void for_each_overlapping_step(int64_t byte_count, const Body& body) {
  for (int64_t i = 0; i + Step < byte_count; i += Step) body(i);
  body(byte_count - Step);
}

template <bool HasB, bool BroadcastColumns, bool Multiply>
void apply_fixed_point_specialized(const TypedMatrix& a_matrix, const TypedMatrix& b_matrix,
                                   Shape shape, const FixedPointParams& params,
                                   const TypedMatrix& out_matrix) {
  const Matrix<const uint8_t> a{static_cast<uint8_t*>(a_matrix.data), a_matrix.stride};
  const Matrix<const uint8_t> b{static_cast<uint8_t*>(b_matrix.data), b_matrix.stride};
  const Matrix<uint8_t> out{static_cast<uint8_t*>(out_matrix.data), out_matrix.stride};
  const Int16Vector a_zero_point = splat_int16(params.a_zero_point);
  const Int16Vector b_zero_point = splat_int16(params.b_zero_point);
  const Int16Vector zero_point = splat_int16(params.zero_point);
  for_each_overlapping_step<2 * kLanes>(shape.columns, [&](int64_t i) WB_INLINE_LAMBDA {
    const int64_t c = params.per_column ? i : 0;
    const Int16Vector a_factor = load(params.a_factor + c), b_factor = load(params.b_factor + c);
    const Int16Vector output_factor = load(params.output_factor + c);
    const Int16Vector output_min = load(params.output_min + c);
    const Int16Vector output_max = load(params.output_max + c);
    for (int64_t r = 0; r < shape.rows; ++r) {
      Int16Vector v = shift_left_7(widen_bytes(a.at(r, i).data) - a_zero_point), y = zero_point;
      if constexpr (HasB)
        y = shift_left_7(
            (BroadcastColumns ? splat_byte(b.at(r).data) : widen_bytes(b.at(r, i).data)) -
            b_zero_point);
      v = multiply_q15(Multiply ? multiply_q15(v, y) : v, a_factor);
      if (HasB && !Multiply) v = v + multiply_q15(y, b_factor);
      narrow_bytes(
          out.at(r, i).data,
          minimum(output_max, maximum(output_min, multiply_q15(v, output_factor))) + zero_point);
    }
  });
}

void apply_elementwise_fixed_point(const TypedMatrix& a, const TypedMatrix& b, Shape shape,
                                   const FixedPointParams& params, const TypedMatrix& out) {
  if (b.dtype == TypedMatrix::kAbsent)
    return apply_fixed_point_specialized<false, false, false>(a, b, shape, params, out);
  dispatch_bool(b.broadcast_columns, [&](auto broadcast_columns) {
    dispatch_bool(params.multiply, [&](auto multiply) {
      apply_fixed_point_specialized<true, decltype(broadcast_columns)::value,
                                    decltype(multiply)::value>(a, b, shape, params, out);
    });
  });
}

void copy_rows(Matrix<const uint8_t> x, Shape shape, Matrix<uint8_t> out) {
  const auto for_each_row = [&](const auto& copy_row) WB_INLINE_LAMBDA {
    for (int64_t r = 0; r < shape.rows; ++r) copy_row(x.at(r).data, out.at(r).data);
  };
  const int64_t byte_count = shape.columns;
  if (byte_count >= kVectorBytes) {
    for_each_row([&](const uint8_t* source, uint8_t* destination) WB_INLINE_LAMBDA {
      for_each_overlapping_step<kVectorBytes>(byte_count, [&](int64_t i) WB_INLINE_LAMBDA {
        store_raw(destination + i, load_raw(source + i));
      });
    });
  } else if (byte_count > 32) {
    for_each_row([&](const uint8_t* source, uint8_t* destination) WB_INLINE_LAMBDA {
      std::memcpy(destination, source, 32);
      std::memcpy(destination + byte_count - 32, source + byte_count - 32, 32);
    });
  } else if (byte_count > 16) {
    for_each_row([&](const uint8_t* source, uint8_t* destination) WB_INLINE_LAMBDA {
      std::memcpy(destination, source, 16);
      std::memcpy(destination + byte_count - 16, source + byte_count - 16, 16);
    });
  } else {
    for_each_row([](const uint8_t* source, uint8_t* destination)
                     WB_INLINE_LAMBDA { std::memcpy(destination, source, 16); });
  }
}

void max_pool_pixels(const uint8_t* const* pixels, int64_t tap_count, int64_t channel_count,
                     uint8_t* out) {
  if (channel_count >= kVectorBytes) {
    return for_each_overlapping_step<kVectorBytes>(channel_count, [&](int64_t i) WB_INLINE_LAMBDA {
      Int32Vector max_value = splat(0);
      for (int64_t tap = 0; tap < tap_count; ++tap)
        max_value = max_bytes(max_value, load_raw(pixels[tap] + i));
      store_raw(out + i, max_value);
    });
  }
  for_each_vector(channel_count, [&](int64_t i, int lane_count) WB_INLINE_LAMBDA {
    Int32Vector max_value = splat(0);
    for (int64_t tap = 0; tap < tap_count; ++tap)
      max_value = max_bytes(max_value, load_bytes(pixels[tap] + i, lane_count));
    store_bytes(out + i, max_value, lane_count);
  });
}

void sum_pixels(const uint8_t* const* pixels, int64_t tap_count, int64_t channel_count,
                int32_t* out) {
  for_each_vector(channel_count, [&](int64_t i, int lane_count) WB_INLINE_LAMBDA {
    Int32Vector sum = splat(0);
    for (int64_t tap = 0; tap < tap_count; ++tap)
      sum = sum + load_bytes(pixels[tap] + i, lane_count);
    store(out + i, sum);
  });
}

}  // namespace
}  // namespace wb
