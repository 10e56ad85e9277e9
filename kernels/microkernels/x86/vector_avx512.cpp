// SIMD primitives on 512-bit registers. Requires AVX-512 F, BW, DQ, VL and VNNI.
#include "microkernels/x86/transpose.h"

namespace wb {
namespace {

constexpr int kLanes = 16, kGemmVectors = 4;

struct FloatVector {
  __m512 v;
};
struct Int32Vector {
  __m512i v;
};

WB_INLINE __mmask16 make_lane_mask(int lane_count) { return __mmask16((1u << lane_count) - 1); }

WB_INLINE FloatVector splat(float x) { return {_mm512_set1_ps(x)}; }
WB_INLINE Int32Vector splat(int32_t x) { return {_mm512_set1_epi32(x)}; }
WB_INLINE FloatVector load(const float* p, int lane_count = kLanes) {
  return {lane_count == kLanes ? _mm512_loadu_ps(p)
                               : _mm512_maskz_loadu_ps(make_lane_mask(lane_count), p)};
}
WB_INLINE void store(float* p, FloatVector x, int lane_count = kLanes) {
  lane_count == kLanes ? _mm512_storeu_ps(p, x.v)
                       : _mm512_mask_storeu_ps(p, make_lane_mask(lane_count), x.v);
}
WB_INLINE Int32Vector load(const int32_t* p) { return {_mm512_loadu_si512(p)}; }
WB_INLINE void store(int32_t* p, Int32Vector x) { _mm512_storeu_si512(p, x.v); }
WB_INLINE __m128i load_partial_bytes(const void* p, int lane_count) {
  return lane_count == kLanes ? _mm_loadu_si128(static_cast<const __m128i*>(p))
                              : _mm_maskz_loadu_epi8(make_lane_mask(lane_count), p);
}
WB_INLINE Int32Vector load_bytes(const uint8_t* p, int lane_count) {
  return {_mm512_cvtepu8_epi32(load_partial_bytes(p, lane_count))};
}
WB_INLINE Int32Vector load_bytes(const int8_t* p, int lane_count) {
  return {_mm512_cvtepi8_epi32(load_partial_bytes(p, lane_count))};
}
WB_INLINE void store_bytes(uint8_t* p, Int32Vector x, int lane_count) {
  const __m128i narrow = _mm512_cvtepi32_epi8(x.v);
  lane_count == kLanes ? _mm_storeu_si128(reinterpret_cast<__m128i*>(p), narrow)
                       : _mm_mask_storeu_epi8(p, make_lane_mask(lane_count), narrow);
}

WB_INLINE FloatVector operator+(FloatVector a, FloatVector b) { return {_mm512_add_ps(a.v, b.v)}; }
WB_INLINE FloatVector operator-(FloatVector a, FloatVector b) { return {_mm512_sub_ps(a.v, b.v)}; }
WB_INLINE FloatVector operator*(FloatVector a, FloatVector b) { return {_mm512_mul_ps(a.v, b.v)}; }
WB_INLINE FloatVector operator/(FloatVector a, FloatVector b) { return {_mm512_div_ps(a.v, b.v)}; }
WB_INLINE FloatVector minimum(FloatVector a, FloatVector b) { return {_mm512_min_ps(a.v, b.v)}; }
WB_INLINE FloatVector maximum(FloatVector a, FloatVector b) { return {_mm512_max_ps(a.v, b.v)}; }
WB_INLINE FloatVector fma(FloatVector a, FloatVector b, FloatVector c) {
  return {_mm512_fmadd_ps(a.v, b.v, c.v)};
}
WB_INLINE FloatVector mul_add(FloatVector a, FloatVector b, FloatVector c) { return fma(a, b, c); }
WB_INLINE FloatVector select_less(FloatVector a, FloatVector b, FloatVector if_true,
                                  FloatVector if_false) {
  return {_mm512_mask_blend_ps(_mm512_cmp_ps_mask(a.v, b.v, _CMP_LT_OQ), if_false.v, if_true.v)};
}
WB_INLINE float reduce_min(FloatVector x) { return _mm512_reduce_min_ps(x.v); }
WB_INLINE float reduce_max(FloatVector x) { return _mm512_reduce_max_ps(x.v); }
WB_INLINE float reduce_add(FloatVector x) { return _mm512_reduce_add_ps(x.v); }

WB_INLINE Int32Vector operator+(Int32Vector a, Int32Vector b) {
  return {_mm512_add_epi32(a.v, b.v)};
}
WB_INLINE Int32Vector operator-(Int32Vector a, Int32Vector b) {
  return {_mm512_sub_epi32(a.v, b.v)};
}
WB_INLINE Int32Vector operator*(Int32Vector a, Int32Vector b) {
  return {_mm512_mullo_epi32(a.v, b.v)};
}
WB_INLINE Int32Vector operator|(Int32Vector a, Int32Vector b) {
  return {_mm512_or_si512(a.v, b.v)};
}
WB_INLINE Int32Vector operator&(Int32Vector a, Int32Vector b) {
  return {_mm512_and_si512(a.v, b.v)};
}
WB_INLINE Int32Vector operator^(Int32Vector a, Int32Vector b) {
  return {_mm512_xor_si512(a.v, b.v)};
}
WB_INLINE Int32Vector dot_int16_pairs(Int32Vector sum, Int32Vector a, Int32Vector b) {
#ifdef WB_GCC_ASM_WORKAROUNDS
  asm("vpdpwssd %2, %1, %0" : "+v"(sum.v) : "v"(b.v), "vm"(a.v));
  return sum;
#else
  return {_mm512_dpwssd_epi32(sum.v, a.v, b.v)};
#endif
}
WB_INLINE Int32Vector max_bytes(Int32Vector a, Int32Vector b) {
  return {_mm512_max_epu8(a.v, b.v)};
}
WB_INLINE Int32Vector shift_left(Int32Vector x, int bits) { return {_mm512_slli_epi32(x.v, bits)}; }
WB_INLINE Int32Vector shift_right(Int32Vector x, int bits) {
  return {_mm512_srai_epi32(x.v, bits)};
}

WB_INLINE FloatVector to_floats(Int32Vector x) { return {_mm512_cvtepi32_ps(x.v)}; }
WB_INLINE Int32Vector round_to_ints(FloatVector x) { return {_mm512_cvtps_epi32(x.v)}; }
WB_INLINE FloatVector as_floats(Int32Vector x) { return {_mm512_castsi512_ps(x.v)}; }
WB_INLINE Int32Vector as_ints(FloatVector x) { return {_mm512_castps_si512(x.v)}; }

struct Int16Vector {
  __m512i v;
};
WB_INLINE Int16Vector splat_int16(int16_t x) { return {_mm512_set1_epi16(x)}; }
WB_INLINE Int16Vector splat_byte(const uint8_t* p) {
  return {_mm512_srli_epi16(_mm512_set1_epi8(char(*p)), 8)};
}
WB_INLINE Int16Vector load(const int16_t* p) { return {_mm512_loadu_si512(p)}; }
WB_INLINE Int16Vector widen_bytes(const uint8_t* p) {
  return {_mm512_cvtepu8_epi16(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(p)))};
}
WB_INLINE void narrow_bytes(uint8_t* p, Int16Vector x) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(p), _mm512_cvtepi16_epi8(x.v));
}
WB_INLINE Int16Vector operator+(Int16Vector a, Int16Vector b) {
  return {_mm512_adds_epi16(a.v, b.v)};
}
WB_INLINE Int16Vector operator-(Int16Vector a, Int16Vector b) {
  return {_mm512_sub_epi16(a.v, b.v)};
}
WB_INLINE Int16Vector shift_left_7(Int16Vector x) { return {_mm512_slli_epi16(x.v, 7)}; }
WB_INLINE Int16Vector multiply_q15(Int16Vector a, Int16Vector b) {
  return {_mm512_mulhrs_epi16(a.v, b.v)};
}
WB_INLINE Int16Vector minimum(Int16Vector a, Int16Vector b) { return {_mm512_min_epi16(a.v, b.v)}; }
WB_INLINE Int16Vector maximum(Int16Vector a, Int16Vector b) { return {_mm512_max_epi16(a.v, b.v)}; }

}  // namespace
}  // namespace wb

#include "microkernels/vector/kernel_table.h"

const wb::VectorKernels wb::kAvx512VectorKernels = wb::make_vector_kernels();
