// SIMD primitives on pairs of NEON registers. Pairs keep all vector pipelines busy, and make every
// reduction add in the same order as on AVX2.
#include <arm_neon.h>

#include "microkernels/microkernel.h"

namespace wb {
namespace {

constexpr int kLanes = 8, kGemmVectors = 2, kTransposeBlock = 4;

struct FloatVector {
  float32x4_t low, high;
};
struct Int32Vector {
  int32x4_t low, high;
};
struct Int16Vector {
  int16x8_t low, high;
};

// Apply an intrinsic to both halves.
#define WB_UNARY(op, a) \
  { op(a.low), op(a.high) }
#define WB_BINARY(op, a, b) \
  { op(a.low, b.low), op(a.high, b.high) }

WB_INLINE FloatVector splat(float x) {
  // Keep x in a register: a multiply can use a scalar operand directly, whereas a broadcast load
  // occupies a vector pipeline.
  if (!__builtin_constant_p(x)) asm("" : "+w"(x));
  return {vdupq_n_f32(x), vdupq_n_f32(x)};
}
WB_INLINE Int32Vector splat(int32_t x) { return {vdupq_n_s32(x), vdupq_n_s32(x)}; }

// NEON has no masked loads or stores, so these access up to 4 lanes with narrower instructions.
WB_INLINE float32x4_t load_partial(const float* p, int lane_count) {
  if (lane_count >= 4) return vld1q_f32(p);
  const float32x2_t zero = vdup_n_f32(0);
  if (lane_count < 2) return vcombine_f32(vld1_lane_f32(p, zero, 0), zero);
  return vcombine_f32(vld1_f32(p), lane_count == 3 ? vld1_lane_f32(p + 2, zero, 0) : zero);
}
WB_INLINE void store_partial(float* p, float32x4_t x, int lane_count) {
  if (lane_count >= 4) return vst1q_f32(p, x);
  if (lane_count < 2) return vst1q_lane_f32(p, x, 0);
  vst1_f32(p, vget_low_f32(x));
  if (lane_count == 3) vst1q_lane_f32(p + 2, x, 2);
}
WB_INLINE FloatVector load(const float* p, int lane_count = kLanes) {
  return {load_partial(p, lane_count),
          lane_count > 4 ? load_partial(p + 4, lane_count - 4) : vdupq_n_f32(0)};
}
WB_INLINE void store(float* p, FloatVector x, int lane_count = kLanes) {
  store_partial(p, x.low, lane_count);
  if (lane_count > 4) store_partial(p + 4, x.high, lane_count - 4);
}
// As bytes, since p may be unaligned and may point to any type.
WB_INLINE Int32Vector load(const int32_t* p) {
  const auto* bytes = reinterpret_cast<const int8_t*>(p);
  return {vreinterpretq_s32_s8(vld1q_s8(bytes)), vreinterpretq_s32_s8(vld1q_s8(bytes + 16))};
}
WB_INLINE void store(int32_t* p, Int32Vector x) {
  auto* bytes = reinterpret_cast<int8_t*>(p);
  vst1q_s8(bytes, vreinterpretq_s8_s32(x.low));
  vst1q_s8(bytes + 16, vreinterpretq_s8_s32(x.high));
}
WB_INLINE uint8x8_t load_partial_bytes(const void* data, int lane_count) {
  const auto* p = static_cast<const uint8_t*>(data);
  if (lane_count == kLanes) return vld1_u8(p);
  uint64_t word = 0;
  while (lane_count--) word = word << 8 | p[lane_count];
  return vcreate_u8(word);
}
WB_INLINE Int32Vector load_bytes(const uint8_t* p, int lane_count) {
  const uint16x8_t x = vmovl_u8(load_partial_bytes(p, lane_count));
  return {vreinterpretq_s32_u32(vmovl_u16(vget_low_u16(x))),
          vreinterpretq_s32_u32(vmovl_high_u16(x))};
}
WB_INLINE Int32Vector load_bytes(const int8_t* p, int lane_count) {
  const int16x8_t x = vmovl_s8(vreinterpret_s8_u8(load_partial_bytes(p, lane_count)));
  return {vmovl_s16(vget_low_s16(x)), vmovl_high_s16(x)};
}
WB_INLINE void store_bytes(uint8_t* p, Int32Vector x, int lane_count) {
  const uint8x8_t narrow = vqmovun_s16(vqmovn_high_s32(vqmovn_s32(x.low), x.high));
  if (lane_count == kLanes) return vst1_u8(p, narrow);
  for (uint64_t word = vget_lane_u64(vreinterpret_u64_u8(narrow), 0); lane_count--; word >>= 8)
    *p++ = uint8_t(word);
}

WB_INLINE FloatVector operator+(FloatVector a, FloatVector b) { return WB_BINARY(vaddq_f32, a, b); }
WB_INLINE FloatVector operator-(FloatVector a, FloatVector b) { return WB_BINARY(vsubq_f32, a, b); }
WB_INLINE FloatVector operator*(FloatVector a, FloatVector b) { return WB_BINARY(vmulq_f32, a, b); }
WB_INLINE FloatVector operator/(FloatVector a, FloatVector b) { return WB_BINARY(vdivq_f32, a, b); }
WB_INLINE FloatVector fma(FloatVector a, FloatVector b, FloatVector c) {
  return {vfmaq_f32(c.low, a.low, b.low), vfmaq_f32(c.high, a.high, b.high)};
}
WB_INLINE FloatVector mul_add(FloatVector a, FloatVector b, FloatVector c) { return fma(a, b, c); }
WB_INLINE FloatVector select_less(FloatVector a, FloatVector b, FloatVector if_true,
                                  FloatVector if_false) {
  return {vbslq_f32(vcltq_f32(a.low, b.low), if_true.low, if_false.low),
          vbslq_f32(vcltq_f32(a.high, b.high), if_true.high, if_false.high)};
}
// Neither fmin nor fminnm gives b where either is NaN.
WB_INLINE FloatVector minimum(FloatVector a, FloatVector b) { return select_less(a, b, a, b); }
WB_INLINE FloatVector maximum(FloatVector a, FloatVector b) { return select_less(b, a, a, b); }

WB_INLINE float reduce_min(FloatVector x) { return vminvq_f32(vminq_f32(x.low, x.high)); }
WB_INLINE float reduce_max(FloatVector x) { return vmaxvq_f32(vmaxq_f32(x.low, x.high)); }
WB_INLINE float reduce_add(FloatVector x) {
  const float32x4_t half_sums = vaddq_f32(x.low, x.high);
  return vaddv_f32(vadd_f32(vget_low_f32(half_sums), vget_high_f32(half_sums)));
}

// Integer arithmetic is unsigned, because GCC assumes that the signed intrinsics never overflow.
WB_INLINE uint32x4_t as_unsigned(int32x4_t x) { return vreinterpretq_u32_s32(x); }
#define WB_WRAPPING(op, a, b)                                               \
  {                                                                         \
    vreinterpretq_s32_u32(op(as_unsigned(a.low), as_unsigned(b.low))),      \
        vreinterpretq_s32_u32(op(as_unsigned(a.high), as_unsigned(b.high))) \
  }
WB_INLINE Int32Vector operator+(Int32Vector a, Int32Vector b) {
  return WB_WRAPPING(vaddq_u32, a, b);
}
WB_INLINE Int32Vector operator-(Int32Vector a, Int32Vector b) {
  return WB_WRAPPING(vsubq_u32, a, b);
}
WB_INLINE Int32Vector operator*(Int32Vector a, Int32Vector b) {
  return WB_WRAPPING(vmulq_u32, a, b);
}
WB_INLINE Int32Vector operator|(Int32Vector a, Int32Vector b) { return WB_BINARY(vorrq_s32, a, b); }
WB_INLINE Int32Vector operator&(Int32Vector a, Int32Vector b) { return WB_BINARY(vandq_s32, a, b); }
WB_INLINE Int32Vector operator^(Int32Vector a, Int32Vector b) { return WB_BINARY(veorq_s32, a, b); }
WB_INLINE Int32Vector dot_int16_pairs(Int32Vector sum, Int32Vector a, Int32Vector b) {
  const auto deinterleave = [](Int32Vector x) {
    return vuzpq_s16(vreinterpretq_s16_s32(x.low), vreinterpretq_s16_s32(x.high));
  };
  const int16x8x2_t x = deinterleave(a), y = deinterleave(b);
  for (int i = 0; i < 2; ++i)
    sum = {vmlal_s16(sum.low, vget_low_s16(x.val[i]), vget_low_s16(y.val[i])),
           vmlal_high_s16(sum.high, x.val[i], y.val[i])};
  return sum;
}
WB_INLINE int32x4_t max_bytes(int32x4_t a, int32x4_t b) {
  return vreinterpretq_s32_u8(vmaxq_u8(vreinterpretq_u8_s32(a), vreinterpretq_u8_s32(b)));
}
WB_INLINE Int32Vector max_bytes(Int32Vector a, Int32Vector b) { return WB_BINARY(max_bytes, a, b); }
// Written as operators, because the intrinsics require an immediate.
WB_INLINE Int32Vector shift_left(Int32Vector x, int bits) {
  return {vreinterpretq_s32_u32(as_unsigned(x.low) << bits),
          vreinterpretq_s32_u32(as_unsigned(x.high) << bits)};
}
WB_INLINE Int32Vector shift_right(Int32Vector x, int bits) {
  return {x.low >> bits, x.high >> bits};
}

WB_INLINE FloatVector to_floats(Int32Vector x) { return WB_UNARY(vcvtq_f32_s32, x); }
WB_INLINE Int32Vector round_to_ints(FloatVector x) { return WB_UNARY(vcvtnq_s32_f32, x); }
WB_INLINE FloatVector as_floats(Int32Vector x) { return WB_UNARY(vreinterpretq_f32_s32, x); }
WB_INLINE Int32Vector as_ints(FloatVector x) { return WB_UNARY(vreinterpretq_s32_f32, x); }

WB_INLINE void transpose_block(const float* x, int64_t x_stride, float* out, int64_t out_stride) {
  const float32x4x2_t even = vzipq_f32(vld1q_f32(x), vld1q_f32(x + 2 * x_stride));
  const float32x4x2_t odd = vzipq_f32(vld1q_f32(x + x_stride), vld1q_f32(x + 3 * x_stride));
  WB_UNROLL
  for (int half = 0; half < 2; ++half, out += 2 * out_stride) {
    vst1q_f32(out, vzip1q_f32(even.val[half], odd.val[half]));
    vst1q_f32(out + out_stride, vzip2q_f32(even.val[half], odd.val[half]));
  }
}

WB_INLINE Int16Vector splat_int16(int16_t x) { return {vdupq_n_s16(x), vdupq_n_s16(x)}; }
WB_INLINE Int16Vector splat_byte(const uint8_t* p) { return splat_int16(*p); }
WB_INLINE Int16Vector load(const int16_t* p) { return {vld1q_s16(p), vld1q_s16(p + 8)}; }
WB_INLINE Int16Vector widen_bytes(const uint8_t* p) {
  const uint8x16_t x = vld1q_u8(p);
  return {vreinterpretq_s16_u16(vmovl_u8(vget_low_u8(x))), vreinterpretq_s16_u16(vmovl_high_u8(x))};
}
WB_INLINE void narrow_bytes(uint8_t* p, Int16Vector x) {
  vst1q_u8(p, vqmovun_high_s16(vqmovun_s16(x.low), x.high));
}
WB_INLINE Int16Vector operator+(Int16Vector a, Int16Vector b) {
  return WB_BINARY(vqaddq_s16, a, b);
}
WB_INLINE Int16Vector operator-(Int16Vector a, Int16Vector b) { return WB_BINARY(vsubq_s16, a, b); }
WB_INLINE Int16Vector shift_left_7(Int16Vector x) {
  return {vshlq_n_s16(x.low, 7), vshlq_n_s16(x.high, 7)};
}
WB_INLINE Int16Vector multiply_q15(Int16Vector a, Int16Vector b) {
  return WB_BINARY(vqrdmulhq_s16, a, b);
}
WB_INLINE Int16Vector minimum(Int16Vector a, Int16Vector b) { return WB_BINARY(vminq_s16, a, b); }
WB_INLINE Int16Vector maximum(Int16Vector a, Int16Vector b) { return WB_BINARY(vmaxq_s16, a, b); }

}  // namespace
}  // namespace wb

#include "microkernels/vector/kernel_table.h"

const wb::VectorKernels wb::kNeonVectorKernels = wb::make_vector_kernels();
