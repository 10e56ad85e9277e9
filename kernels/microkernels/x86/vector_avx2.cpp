// SIMD primitives on 256-bit registers. Requires AVX2 and FMA.
#include "microkernels/x86/transpose.h"

namespace wb {
namespace {

constexpr int kLanes = 8, kGemmVectors = 2;

struct FloatVector {
  __m256 v;
};
struct Int32Vector {
  __m256i v;
};

WB_INLINE __m256i make_lane_mask(int lane_count) {
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(lane_count),
                            _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}

WB_INLINE FloatVector splat(float x) { return {_mm256_set1_ps(x)}; }
WB_INLINE Int32Vector splat(int32_t x) { return {_mm256_set1_epi32(x)}; }
WB_INLINE FloatVector load(const float* p, int lane_count = kLanes) {
  return {lane_count == kLanes ? _mm256_loadu_ps(p)
                               : _mm256_maskload_ps(p, make_lane_mask(lane_count))};
}
WB_INLINE void store(float* p, FloatVector x, int lane_count = kLanes) {
  lane_count == kLanes ? _mm256_storeu_ps(p, x.v)
                       : _mm256_maskstore_ps(p, make_lane_mask(lane_count), x.v);
}
WB_INLINE Int32Vector load(const int32_t* p) {
  return {_mm256_loadu_si256(reinterpret_cast<const __m256i*>(p))};
}
WB_INLINE void store(int32_t* p, Int32Vector x) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(p), x.v);
}
WB_INLINE __m128i load_partial_bytes(const void* p, int lane_count) {
  if (lane_count == kLanes) return _mm_loadl_epi64(static_cast<const __m128i*>(p));
  uint64_t word = 0;
  for (int i = 0; i < lane_count; ++i) word |= uint64_t(static_cast<const uint8_t*>(p)[i]) << 8 * i;
  return _mm_cvtsi64_si128(int64_t(word));
}
WB_INLINE Int32Vector load_bytes(const uint8_t* p, int lane_count) {
  return {_mm256_cvtepu8_epi32(load_partial_bytes(p, lane_count))};
}
WB_INLINE Int32Vector load_bytes(const int8_t* p, int lane_count) {
  return {_mm256_cvtepi8_epi32(load_partial_bytes(p, lane_count))};
}
WB_INLINE void store_bytes(uint8_t* p, Int32Vector x, int lane_count) {
  const __m128i halves =
      _mm_packs_epi32(_mm256_castsi256_si128(x.v), _mm256_extracti128_si256(x.v, 1));
  const __m128i narrow = _mm_packus_epi16(halves, halves);
  if (lane_count == kLanes) return _mm_storel_epi64(reinterpret_cast<__m128i*>(p), narrow);
  uint64_t word = uint64_t(_mm_cvtsi128_si64(narrow));
  for (int i = 0; i < lane_count; ++i, word >>= 8) p[i] = uint8_t(word);
}

WB_INLINE FloatVector operator+(FloatVector a, FloatVector b) { return {_mm256_add_ps(a.v, b.v)}; }
WB_INLINE FloatVector operator-(FloatVector a, FloatVector b) { return {_mm256_sub_ps(a.v, b.v)}; }
WB_INLINE FloatVector operator*(FloatVector a, FloatVector b) { return {_mm256_mul_ps(a.v, b.v)}; }
WB_INLINE FloatVector operator/(FloatVector a, FloatVector b) { return {_mm256_div_ps(a.v, b.v)}; }
WB_INLINE FloatVector minimum(FloatVector a, FloatVector b) { return {_mm256_min_ps(a.v, b.v)}; }
WB_INLINE FloatVector maximum(FloatVector a, FloatVector b) { return {_mm256_max_ps(a.v, b.v)}; }
WB_INLINE FloatVector fma(FloatVector a, FloatVector b, FloatVector c) {
  return {_mm256_fmadd_ps(a.v, b.v, c.v)};
}
WB_INLINE FloatVector mul_add(FloatVector a, FloatVector b, FloatVector c) { return fma(a, b, c); }
WB_INLINE FloatVector select_less(FloatVector a, FloatVector b, FloatVector if_true,
                                  FloatVector if_false) {
  return {_mm256_blendv_ps(if_false.v, if_true.v, _mm256_cmp_ps(a.v, b.v, _CMP_LT_OQ))};
}

template <class Combine>
WB_INLINE float reduce_lanes(FloatVector x, const Combine& combine) {
  x = combine(x, FloatVector{_mm256_permute2f128_ps(x.v, x.v, 1)});
  x = combine(x, FloatVector{_mm256_permute_ps(x.v, 0x4e)});
  return _mm256_cvtss_f32(combine(x, FloatVector{_mm256_permute_ps(x.v, 0xb1)}).v);
}
WB_INLINE float reduce_min(FloatVector x) {
  return reduce_lanes(x, [](FloatVector a, FloatVector b) { return minimum(a, b); });
}
WB_INLINE float reduce_max(FloatVector x) {
  return reduce_lanes(x, [](FloatVector a, FloatVector b) { return maximum(a, b); });
}
WB_INLINE float reduce_add(FloatVector x) {
  return reduce_lanes(x, [](FloatVector a, FloatVector b) { return a + b; });
}

WB_INLINE Int32Vector operator+(Int32Vector a, Int32Vector b) {
  return {_mm256_add_epi32(a.v, b.v)};
}
WB_INLINE Int32Vector operator-(Int32Vector a, Int32Vector b) {
  return {_mm256_sub_epi32(a.v, b.v)};
}
WB_INLINE Int32Vector operator*(Int32Vector a, Int32Vector b) {
  return {_mm256_mullo_epi32(a.v, b.v)};
}
WB_INLINE Int32Vector operator|(Int32Vector a, Int32Vector b) {
  return {_mm256_or_si256(a.v, b.v)};
}
WB_INLINE Int32Vector operator&(Int32Vector a, Int32Vector b) {
  return {_mm256_and_si256(a.v, b.v)};
}
WB_INLINE Int32Vector operator^(Int32Vector a, Int32Vector b) {
  return {_mm256_xor_si256(a.v, b.v)};
}
WB_INLINE Int32Vector dot_int16_pairs(Int32Vector sum, Int32Vector a, Int32Vector b) {
  return sum + Int32Vector{_mm256_madd_epi16(a.v, b.v)};
}
WB_INLINE Int32Vector max_bytes(Int32Vector a, Int32Vector b) {
  return {_mm256_max_epu8(a.v, b.v)};
}
WB_INLINE Int32Vector shift_left(Int32Vector x, int bits) { return {_mm256_slli_epi32(x.v, bits)}; }
WB_INLINE Int32Vector shift_right(Int32Vector x, int bits) {
  return {_mm256_srai_epi32(x.v, bits)};
}

WB_INLINE FloatVector to_floats(Int32Vector x) { return {_mm256_cvtepi32_ps(x.v)}; }
WB_INLINE Int32Vector round_to_ints(FloatVector x) { return {_mm256_cvtps_epi32(x.v)}; }
WB_INLINE FloatVector as_floats(Int32Vector x) { return {_mm256_castsi256_ps(x.v)}; }
WB_INLINE Int32Vector as_ints(FloatVector x) { return {_mm256_castps_si256(x.v)}; }

struct Int16Vector {
  __m256i v;
};
WB_INLINE Int16Vector splat_int16(int16_t x) { return {_mm256_set1_epi16(x)}; }
WB_INLINE Int16Vector splat_byte(const uint8_t* p) {
  return {_mm256_srli_epi16(_mm256_set1_epi8(char(*p)), 8)};
}
WB_INLINE Int16Vector load(const int16_t* p) {
  return {_mm256_loadu_si256(reinterpret_cast<const __m256i*>(p))};
}
WB_INLINE Int16Vector widen_bytes(const uint8_t* p) {
  return {_mm256_cvtepu8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(p)))};
}
WB_INLINE void narrow_bytes(uint8_t* p, Int16Vector x) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(p),
                   _mm_packus_epi16(_mm256_castsi256_si128(x.v), _mm256_extracti128_si256(x.v, 1)));
}
WB_INLINE Int16Vector operator+(Int16Vector a, Int16Vector b) {
  return {_mm256_adds_epi16(a.v, b.v)};
}
WB_INLINE Int16Vector operator-(Int16Vector a, Int16Vector b) {
  return {_mm256_sub_epi16(a.v, b.v)};
}
WB_INLINE Int16Vector shift_left_7(Int16Vector x) { return {_mm256_slli_epi16(x.v, 7)}; }
WB_INLINE Int16Vector multiply_q15(Int16Vector a, Int16Vector b) {
  return {_mm256_mulhrs_epi16(a.v, b.v)};
}
WB_INLINE Int16Vector minimum(Int16Vector a, Int16Vector b) { return {_mm256_min_epi16(a.v, b.v)}; }
WB_INLINE Int16Vector maximum(Int16Vector a, Int16Vector b) { return {_mm256_max_epi16(a.v, b.v)}; }

}  // namespace
}  // namespace wb

#include "microkernels/vector/kernel_table.h"

const wb::VectorKernels wb::kAvx2VectorKernels = wb::make_vector_kernels();
