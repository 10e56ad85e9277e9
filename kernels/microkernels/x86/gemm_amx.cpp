// The AMX GEMM microkernel, in blocks of 32 rows by 32 columns. Tile registers 0 to 3 hold
// accumulators, 4 and 5 inputs, 6 and 7 weights. A weight panel already has the layout that tdpbusd
// requires. This code has run only on emulated instructions.
#include "microkernels/x86/intrinsics.h"

namespace wb {
namespace {

constexpr int kTileRows = 16;      // rows in a tile register
constexpr int kTileRowBytes = 64;  // bytes in one of its rows
constexpr int kMaxVnniRows = 4;

struct alignas(64) TileConfig {
  uint8_t palette, start_row, reserved[14];
  uint16_t row_bytes[16];
  uint8_t rows[16];
};

// GCC's tile intrinsics do not declare the memory that they read.
WB_INLINE void emit_compiler_barrier() {
#ifdef __GNUC__
  asm volatile("" ::: "memory");
#endif
}

void configure_tiles() {
  static const TileConfig full_tiles{
      1, 0, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
  _tile_loadconfig(&full_tiles);
}

void release_tiles() { _tile_release(); }

struct TileSource {
  const void* data;
  int64_t stride;
};

// A tile load always reads 16 rows of 64 bytes, so a partial block is zero-padded in `scratch`.
WB_INLINE TileSource pad_to_full_tile(const void* data, int64_t stride, int row_count,
                                      int row_bytes, uint8_t* scratch) {
  if (row_count >= kTileRows && row_bytes == kTileRowBytes) return {data, stride};
  std::memset(scratch, 0, kTileRows * kTileRowBytes);
  for (int r = 0; r < scalar_min(row_count, kTileRows); ++r)
    std::memcpy(scratch + r * kTileRowBytes, static_cast<const uint8_t*>(data) + r * stride,
                row_bytes);
  emit_compiler_barrier();
  return {scratch, kTileRowBytes};
}

template <bool TwoRowTiles, bool TwoPanels>
void compute_block(const MicrokernelArgs& args, int panel, int32_t* accumulators,
                   Prefetcher& prefetcher) {
  alignas(64) uint8_t scratch[4][kTileRows * kTileRowBytes];
  _tile_zero(0);
  _tile_zero(1);
  _tile_zero(2);
  _tile_zero(3);
  for (int64_t i = 0; i < args.k; i += kTileRowBytes) {
    const int k_size = int(scalar_min<int64_t>(kTileRowBytes, args.k - i));
    const int8_t* w = args.w + panel * args.panel_stride + i * kPanelColumns;
    const TileSource a_upper =
        pad_to_full_tile(args.a + i, args.a_stride, args.row_count, k_size, scratch[0]);
    const TileSource w_left =
        pad_to_full_tile(w, kTileRowBytes, k_size / 4, kTileRowBytes, scratch[1]);
    _tile_loadd(4, a_upper.data, a_upper.stride);
    _tile_loadd(6, w_left.data, w_left.stride);
    _tile_dpbusd(0, 4, 6);
    if constexpr (TwoPanels) {
      const TileSource w_right = pad_to_full_tile(w + args.panel_stride, kTileRowBytes, k_size / 4,
                                                  kTileRowBytes, scratch[2]);
      _tile_loadd(7, w_right.data, w_right.stride);
      _tile_dpbusd(1, 4, 7);
    }
    if constexpr (TwoRowTiles) {
      const TileSource a_lower =
          pad_to_full_tile(args.a + kTileRows * args.a_stride + i, args.a_stride,
                           args.row_count - kTileRows, k_size, scratch[3]);
      _tile_loadd(5, a_lower.data, a_lower.stride);
      _tile_dpbusd(2, 5, 6);
      if constexpr (TwoPanels) _tile_dpbusd(3, 5, 7);
    }
    for (int line = 0; line < kTileRowBytes / 4; ++line) prefetcher.prefetch_line();
  }
  accumulators += panel * kPanelColumns;
  _tile_stored(0, accumulators, kStripColumns * 4);
  if constexpr (TwoPanels) _tile_stored(1, accumulators + kPanelColumns, kStripColumns * 4);
  if constexpr (TwoRowTiles)
    _tile_stored(2, accumulators + kTileRows * kStripColumns, kStripColumns * 4);
  if constexpr (TwoRowTiles && TwoPanels)
    _tile_stored(3, accumulators + kTileRows * kStripColumns + kPanelColumns, kStripColumns * 4);
}

// Implements the contract of MicrokernelArgs. Requires AMX-INT8, a prior configure_tiles() on this
// thread, and AVX-512 VNNI, which handles up to kMaxVnniRows rows.
void compute_tile(const MicrokernelArgs& args) {
  if (args.row_count <= kMaxVnniRows) return kAvx512VnniMicrokernel.compute_tile(args);
  alignas(64) int32_t scratch[2 * kTileRows * kStripColumns];
  int32_t* accumulators = args.row_count % kTileRows ? scratch : args.accumulators;
  Prefetcher prefetcher(args);
  emit_compiler_barrier();
  for (int panel = 0; panel < args.panel_count; panel += 2) {
    const bool has_two_panels = panel + 1 < args.panel_count;
    if (args.row_count > kTileRows)
      (has_two_panels ? compute_block<true, true>
                      : compute_block<true, false>)(args, panel, accumulators, prefetcher);
    else
      (has_two_panels ? compute_block<false, true>
                      : compute_block<false, false>)(args, panel, accumulators, prefetcher);
  }
  if (accumulators == scratch)
    std::memcpy(args.accumulators, scratch, sizeof(int32_t) * kStripColumns * args.row_count);
}

}  // namespace

const Microkernel kAmxMicrokernel{2 * kTileRows, compute_tile, configure_tiles, release_tiles};

}  // namespace wb
