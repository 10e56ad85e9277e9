// The intrinsics that the x86 microkernels use, in standard C++, following the pseudocode in
// Intel's manual.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <cstring>

template <int Bytes>
struct Register {
  unsigned char bytes[Bytes];

  template <class T>
  T get_lane(int lane) const {
    T value;
    std::memcpy(&value, bytes + lane * sizeof(T), sizeof(T));
    return value;
  }
};
using __m256i = Register<32>;
using __m512i = Register<64>;

template <class R, class T, class ComputeLane>
R generate_lanes(const ComputeLane& compute_lane) {
  R result;
  for (int i = 0; i < int(sizeof(R) / sizeof(T)); ++i) {
    const T value = T(compute_lane(i));  // wraps, as the instructions do
    std::memcpy(result.bytes + i * sizeof(T), &value, sizeof(T));
  }
  return result;
}
#define LANES(R, T, expression) \
  generate_lanes<R, T>([&]([[maybe_unused]] int i) { return expression; })

inline int64_t sum_byte_products(const unsigned char* a, const unsigned char* w, int count) {
  int64_t sum = 0;
  for (int i = 0; i < count; ++i) sum += a[i] * int8_t(w[i]);
  return sum;
}

template <class R>
R dpbusd(R sum, R a, R w) {
  return LANES(
      R, int32_t,
      sum.template get_lane<int32_t>(i) + sum_byte_products(a.bytes + 4 * i, w.bytes + 4 * i, 4));
}

constexpr int _MM_HINT_T1 = 2;
inline void _mm_prefetch(const char*, int) {}

inline __m512i _mm512_setzero_si512() { return {}; }
inline __m512i _mm512_set1_epi32(int32_t x) { return LANES(__m512i, int32_t, x); }
inline __m512i _mm512_loadu_si512(const void* p) { return *static_cast<const __m512i*>(p); }
inline void _mm512_storeu_si512(void* p, __m512i v) { std::memcpy(p, &v, sizeof v); }
inline __m512i _mm512_dpbusd_epi32(__m512i s, __m512i a, __m512i w) { return dpbusd(s, a, w); }

inline __m256i _mm256_setzero_si256() { return {}; }
inline __m256i _mm256_set1_epi32(int32_t x) { return LANES(__m256i, int32_t, x); }
inline __m256i _mm256_set1_epi16(int16_t x) { return LANES(__m256i, int16_t, x); }
inline __m256i _mm256_loadu_si256(const __m256i* p) { return *p; }
inline void _mm256_storeu_si256(__m256i* p, __m256i v) { std::memcpy(p, &v, sizeof v); }
inline __m256i _mm256_dpbusd_avx_epi32(__m256i s, __m256i a, __m256i w) { return dpbusd(s, a, w); }
inline __m256i _mm256_add_epi32(__m256i a, __m256i b) {
  return LANES(__m256i, int32_t, int64_t(a.get_lane<int32_t>(i)) + b.get_lane<int32_t>(i));
}
inline __m256i _mm256_add_epi16(__m256i a, __m256i b) {
  return LANES(__m256i, int16_t, a.get_lane<int16_t>(i) + b.get_lane<int16_t>(i));
}
inline __m256i _mm256_slli_epi16(__m256i a, int n) {
  return LANES(__m256i, int16_t, a.get_lane<uint16_t>(i) << n);
}
inline __m256i _mm256_srai_epi16(__m256i a, int n) {
  return LANES(__m256i, int16_t, a.get_lane<int16_t>(i) >> n);
}
inline __m256i _mm256_madd_epi16(__m256i a, __m256i b) {
  const auto multiply_lane = [&](int i) {
    return int64_t(a.get_lane<int16_t>(i)) * b.get_lane<int16_t>(i);
  };
  return LANES(__m256i, int32_t, multiply_lane(2 * i) + multiply_lane(2 * i + 1));
}
inline __m256i _mm256_maddubs_epi16(__m256i a, __m256i w) {
  const auto saturate_int16 = [](int64_t x) { return x > 32767 ? 32767 : x < -32768 ? -32768 : x; };
  return LANES(__m256i, int16_t,
               saturate_int16(sum_byte_products(a.bytes + 2 * i, w.bytes + 2 * i, 2)));
}

// Using a tile that is not configured aborts, where the CPU would raise #UD.
struct EmulatedTile {
  int rows, row_bytes;
  __m512i data[16];
};
inline thread_local EmulatedTile emulated_tiles[8];

inline EmulatedTile& get_configured_tile(int index) {
  if (emulated_tiles[index].rows == 0) std::abort();
  return emulated_tiles[index];
}
inline void _tile_release() { std::memset(emulated_tiles, 0, sizeof emulated_tiles); }
inline void _tile_loadconfig(const void* memory) {
  const __m512i config = _mm512_loadu_si512(memory);
  if (config.bytes[0] != 1) std::abort();
  for (int t = 0; t < 8; ++t)
    emulated_tiles[t] = {config.bytes[48 + t], config.get_lane<uint16_t>(8 + t), {}};
}
inline void _tile_zero(int t) { std::memset(get_configured_tile(t).data, 0, sizeof(__m512i) * 16); }
inline void _tile_loadd(int t, const void* base, int64_t stride) {
  EmulatedTile& tile = get_configured_tile(t);
  for (int r = 0; r < tile.rows; ++r)
    std::memcpy(&tile.data[r], static_cast<const char*>(base) + r * stride, tile.row_bytes);
}
inline void _tile_stored(int t, void* base, int64_t stride) {
  const EmulatedTile& tile = get_configured_tile(t);
  for (int r = 0; r < tile.rows; ++r)
    std::memcpy(static_cast<char*>(base) + r * stride, &tile.data[r], tile.row_bytes);
}
inline void _tile_dpbusd(int accumulators, int inputs, int weights) {
  EmulatedTile &c = get_configured_tile(accumulators), &a = get_configured_tile(inputs),
               &b = get_configured_tile(weights);
  if (c.rows != a.rows || c.row_bytes != b.row_bytes || a.row_bytes != 4 * b.rows) std::abort();
  for (int r = 0; r < c.rows; ++r)
    for (int k = 0; k < b.rows; ++k)
      c.data[r] = dpbusd(c.data[r], _mm512_set1_epi32(a.data[r].get_lane<int32_t>(k)), b.data[k]);
}
