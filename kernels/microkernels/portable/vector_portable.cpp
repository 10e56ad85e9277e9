// SIMD primitives in standard C++, on short arrays that compilers can keep in one register.
#include <cmath>
#include <cstring>

#include "microkernels/microkernel.h"

namespace wb {
namespace {

constexpr int kLanes = 4, kGemmVectors = 2, kTransposeBlock = 4;

template <class T>
struct Lanes {
  T v[kLanes];
};
using FloatVector = Lanes<float>;
using Int32Vector = Lanes<int32_t>;

template <class T, class ComputeLane>
WB_INLINE Lanes<T> generate_lanes(const ComputeLane& compute_lane) {
  Lanes<T> result;
  for (int i = 0; i < kLanes; ++i) result.v[i] = T(compute_lane(i));
  return result;
}
#define WB_LANES(type, expression) generate_lanes<type>([&](int i) { return expression; })

template <class T>
WB_INLINE Lanes<T> splat(T x) {
  return {{x, x, x, x}};
}
template <class T>
WB_INLINE Lanes<T> load(const T* p, int lane_count = kLanes) {
  Lanes<T> x{};
  std::memcpy(x.v, p, sizeof(T) * lane_count);  // p may be unaligned
  return x;
}
template <class T>
WB_INLINE void store(T* p, Lanes<T> x, int lane_count = kLanes) {
  std::memcpy(p, x.v, sizeof(T) * lane_count);
}
template <class Byte>
WB_INLINE Int32Vector load_bytes(const Byte* p, int lane_count) {
  return WB_LANES(int32_t, i < lane_count ? p[i] : 0);
}
WB_INLINE void store_bytes(uint8_t* p, Int32Vector x, int lane_count) {
  for (int i = 0; i < lane_count; ++i) p[i] = uint8_t(x.v[i]);
}

WB_INLINE FloatVector operator+(FloatVector a, FloatVector b) {
  return WB_LANES(float, a.v[i] + b.v[i]);
}
WB_INLINE FloatVector operator-(FloatVector a, FloatVector b) {
  return WB_LANES(float, a.v[i] - b.v[i]);
}
WB_INLINE FloatVector operator*(FloatVector a, FloatVector b) {
  return WB_LANES(float, a.v[i] * b.v[i]);
}
WB_INLINE FloatVector operator/(FloatVector a, FloatVector b) {
  return WB_LANES(float, a.v[i] / b.v[i]);
}
WB_INLINE FloatVector select_less(FloatVector a, FloatVector b, FloatVector if_true,
                                  FloatVector if_false) {
  return WB_LANES(float, a.v[i] < b.v[i] ? if_true.v[i] : if_false.v[i]);
}
WB_INLINE FloatVector minimum(FloatVector a, FloatVector b) { return select_less(a, b, a, b); }
WB_INLINE FloatVector maximum(FloatVector a, FloatVector b) { return select_less(b, a, a, b); }
WB_INLINE FloatVector fma(FloatVector a, FloatVector b, FloatVector c) {
  return WB_LANES(float, std::fma(a.v[i], b.v[i], c.v[i]));
}
WB_INLINE FloatVector mul_add(FloatVector a, FloatVector b, FloatVector c) { return a * b + c; }
WB_INLINE float reduce_min(FloatVector x) {
  return scalar_min(scalar_min(x.v[0], x.v[1]), scalar_min(x.v[2], x.v[3]));
}
WB_INLINE float reduce_max(FloatVector x) { return -reduce_min(splat(0.f) - x); }
WB_INLINE float reduce_add(FloatVector x) { return (x.v[0] + x.v[1]) + (x.v[2] + x.v[3]); }

// Unsigned, so that they wrap as the instructions do.
WB_INLINE Int32Vector operator+(Int32Vector a, Int32Vector b) {
  return WB_LANES(int32_t, uint32_t(a.v[i]) + b.v[i]);
}
WB_INLINE Int32Vector operator-(Int32Vector a, Int32Vector b) {
  return WB_LANES(int32_t, uint32_t(a.v[i]) - b.v[i]);
}
WB_INLINE Int32Vector operator*(Int32Vector a, Int32Vector b) {
  return WB_LANES(int32_t, uint32_t(a.v[i]) * b.v[i]);
}
WB_INLINE Int32Vector operator|(Int32Vector a, Int32Vector b) {
  return WB_LANES(int32_t, a.v[i] | b.v[i]);
}
WB_INLINE Int32Vector operator&(Int32Vector a, Int32Vector b) {
  return WB_LANES(int32_t, a.v[i] & b.v[i]);
}
WB_INLINE Int32Vector operator^(Int32Vector a, Int32Vector b) {
  return WB_LANES(int32_t, a.v[i] ^ b.v[i]);
}
WB_INLINE Int32Vector dot_int16_pairs(Int32Vector sum, Int32Vector a, Int32Vector b) {
  return sum +
         WB_LANES(int32_t, int16_t(a.v[i]) * int16_t(b.v[i]) + (a.v[i] >> 16) * (b.v[i] >> 16));
}
WB_INLINE Int32Vector shift_left(Int32Vector x, int bits) {
  return WB_LANES(int32_t, uint32_t(x.v[i]) << bits);
}
WB_INLINE Int32Vector shift_right(Int32Vector x, int bits) {
  return WB_LANES(int32_t, x.v[i] >> bits);
}

template <class To, class From>
WB_INLINE To bit_cast(From x) {
  To result;
  std::memcpy(&result, &x, sizeof result);
  return result;
}
WB_INLINE Int32Vector max_bytes(Int32Vector a, Int32Vector b) {
  auto *x = reinterpret_cast<uint8_t*>(a.v), *y = reinterpret_cast<uint8_t*>(b.v);
  for (size_t i = 0; i < sizeof a; ++i) x[i] = x[i] < y[i] ? y[i] : x[i];
  return a;
}
WB_INLINE FloatVector as_floats(Int32Vector x) { return bit_cast<FloatVector>(x); }
WB_INLINE Int32Vector as_ints(FloatVector x) { return bit_cast<Int32Vector>(x); }
WB_INLINE FloatVector to_floats(Int32Vector x) { return WB_LANES(float, x.v[i]); }
// Adding 1.5 * 2^23 rounds half to even, for any x of less than 2^22.
WB_INLINE Int32Vector round_to_ints(FloatVector x) {
  const FloatVector magic_bias = splat(12582912.f);
  return as_ints(x + magic_bias) - as_ints(magic_bias);
}

WB_INLINE void transpose_block(const float* x, int64_t x_stride, float* out, int64_t out_stride) {
  for (int r = 0; r < kTransposeBlock; ++r)
    for (int c = 0; c < kTransposeBlock; ++c) out[c * out_stride + r] = x[r * x_stride + c];
}

struct Int16Vector {
  int16_t v[2 * kLanes];
};
template <class ComputeLane>
WB_INLINE Int16Vector generate_int16_lanes(const ComputeLane& compute_lane) {
  Int16Vector result;
  for (int i = 0; i < 2 * kLanes; ++i) result.v[i] = int16_t(compute_lane(i));
  return result;
}
#define WB_INT16_LANES(expression) \
  generate_int16_lanes([&]([[maybe_unused]] int i) { return expression; })

WB_INLINE Int16Vector splat_int16(int16_t x) { return WB_INT16_LANES(x); }
WB_INLINE Int16Vector splat_byte(const uint8_t* p) { return WB_INT16_LANES(*p); }
WB_INLINE Int16Vector load(const int16_t* p) { return WB_INT16_LANES(p[i]); }
WB_INLINE Int16Vector widen_bytes(const uint8_t* p) { return WB_INT16_LANES(p[i]); }
WB_INLINE void narrow_bytes(uint8_t* p, Int16Vector x) {
  for (int i = 0; i < 2 * kLanes; ++i) p[i] = uint8_t(x.v[i]);
}
WB_INLINE Int16Vector operator+(Int16Vector a, Int16Vector b) {
  return WB_INT16_LANES(-scalar_min(32768, -scalar_min(32767, a.v[i] + b.v[i])));
}
WB_INLINE Int16Vector operator-(Int16Vector a, Int16Vector b) {
  return WB_INT16_LANES(a.v[i] - b.v[i]);
}
WB_INLINE Int16Vector shift_left_7(Int16Vector x) { return WB_INT16_LANES(x.v[i] * 128); }
WB_INLINE Int16Vector multiply_q15(Int16Vector a, Int16Vector b) {
  return WB_INT16_LANES((a.v[i] * b.v[i] + 16384) >> 15);
}
WB_INLINE Int16Vector minimum(Int16Vector a, Int16Vector b) {
  return WB_INT16_LANES(scalar_min(a.v[i], b.v[i]));
}
WB_INLINE Int16Vector maximum(Int16Vector a, Int16Vector b) {
  return WB_INT16_LANES(a.v[i] < b.v[i] ? b.v[i] : a.v[i]);
}

}  // namespace
}  // namespace wb

#include "microkernels/vector/kernel_table.h"

const wb::VectorKernels wb::kPortableVectorKernels = wb::make_vector_kernels();
