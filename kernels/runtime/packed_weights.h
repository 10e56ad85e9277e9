// Read-only views of the packed buffers that workbench/engines/packing.py writes.
#pragma once

#include "runtime/check.h"
#include "runtime/engine.h"
#include "runtime/qparams.h"
#include "runtime/span.h"

namespace wb {

// Exported programs store these tags, the InputMode values and the field order of PackedHeader.
enum PackedLayout : int64_t {
  kPanelLayout = 0x57423101,  // weights as [groups][n / 16][k / 4][16][4], for GEMM
  kRowLayout = 0x57423102,    // weights as [n][k], for embeddings
  // Static qparams without weights. Only layout, byte_count, engine_id, channels, input_mode,
  // input_quant_max, input_multiplier_offset and input_qparams_offset are set; the rest are 0.
  kQParamsLayout = 0x57423103,
};

enum InputMode : int64_t { kFloatInput, kPerRow, kPerTensor, kStatic };

struct PackedHeader {
  int64_t layout, byte_count, engine_id;
  int64_t groups, n, k;               // `groups` matrices of n outputs and k inputs
  int64_t channels;                   // of the input; equal to k, except in a convolution
  int64_t bits;                       // 8, or 4 for two weights per byte, low nibble first
  int64_t group_size;                 // consecutive weights along k that share a scale
  int64_t int16_accumulation_length;  // see MicrokernelArgs
  int64_t input_mode, input_quant_max, input_symmetric;
  // Byte offsets of the sections from the start of the header. 0 marks an absent section.
  int64_t weights_offset, scales_offset, zero_points_offset, weight_sums_offset, bias_offset;
  int64_t input_multiplier_offset;
  int64_t input_qparams_offset;  // of float32 [scale, zero_point, 0, 0]
  int64_t dynamic_fallback;      // whether a sample outside the static range gets dynamic qparams
};

// Checks that `buffer` starts with a header of either layout that matches `byte_count`.
inline const PackedHeader& read_header(const void* buffer, int64_t byte_count, PackedLayout layout,
                                       PackedLayout alternative_layout) {
  const auto* header = static_cast<const PackedHeader*>(buffer);
  const bool is_readable =
      byte_count >= int64_t(sizeof(PackedHeader)) && reinterpret_cast<uintptr_t>(buffer) % 8 == 0;
  WB_REQUIRE(is_readable && (header->layout == layout || header->layout == alternative_layout) &&
                 header->byte_count == byte_count,
             "These packed weights have another layout than this op reads: expected an 8-byte "
             "aligned header with tag ",
             int64_t(layout), " and size ", byte_count, ", got ",
             is_readable ? "tag " + format_value(header->layout) + " and size " +
                               format_value(header->byte_count)
                         : "a truncated or misaligned header",
             ". Load the saved model again with wb.load, or quantize it again, with this release.");
  return *header;
}

// Returns null for an absent section.
template <class T>
const T* get_section(const void* buffer, int64_t offset) {
  return offset ? reinterpret_cast<const T*>(static_cast<const char*>(buffer) + offset) : nullptr;
}

// All fields are 0 if the buffer has no static qparams.
inline QParams read_input_qparams(const void* buffer, const PackedHeader& header) {
  const float* values = get_section<float>(buffer, header.input_qparams_offset);
  return values ? QParams{values[0], int32_t(values[1]), int32_t(header.input_quant_max)}
                : QParams{};
}

// A qparams operand of a fused op: a standalone qparams buffer, or the packed buffer of a static
// layer, which supplies its input qparams.
struct PackedQParams {
  PackedQParams(const void* buffer, int64_t byte_count) {
    const PackedHeader& header = read_header(buffer, byte_count, kQParamsLayout, kPanelLayout);
    WB_REQUIRE(header.input_mode == kStatic,
               "A quantized tensor needs static qparams: expected input_mode ", int64_t(kStatic),
               ", got ", header.input_mode, ".");
    qparams = {read_input_qparams(buffer, header),
               get_section<float>(buffer, header.input_multiplier_offset), header.channels};
    engine_id = header.engine_id;
  }

  ChannelQParams qparams;
  int64_t engine_id;
};

// One layer's weights. The buffer must outlive the view.
struct PackedWeights : PackedHeader {
  PackedWeights(const void* buffer, int64_t size, PackedLayout expected_layout)
      : PackedHeader(read_header(buffer, size, expected_layout, expected_layout)),
        engine(select_engine(engine_id)),
        padded_n(expected_layout == kPanelLayout ? round_up(n, kPanelColumns) : n),
        padded_k(round_up(k, kKAlignment)),
        weights(get_section<int8_t>(buffer, weights_offset)),
        scales(get_section<float>(buffer, scales_offset)),
        zero_points(get_section<int32_t>(buffer, zero_points_offset)),
        weight_sums(get_section<int32_t>(buffer, weight_sums_offset)),
        bias(get_section<float>(buffer, bias_offset)),
        input_multiplier(get_section<float>(buffer, input_multiplier_offset)),
        input_qparams(read_input_qparams(buffer, *this)) {}

  int64_t get_output_count() const { return groups * n; }
  int64_t get_panel_count() const { return padded_n / kPanelColumns; }
  int64_t get_panel_bytes() const { return padded_k * kPanelColumns * bits / 8; }
  const int8_t* get_panel(int64_t group, int64_t index) const {
    return weights + (group * get_panel_count() + index) * get_panel_bytes();
  }

  Engine engine;
  int64_t padded_n, padded_k;
  const int8_t* weights;
  const float* scales;            // [k / group_size][groups * padded_n]
  const int32_t* zero_points;     // the same shape, or null for symmetric weights
  const int32_t* weight_sums;     // [groups * padded_n]: the sum over k of weight - zero_point
  const float* bias;              // [groups * padded_n]
  const float* input_multiplier;  // [channels], or null without smoothing
  QParams input_qparams;          // valid if input_mode is kStatic
};

}  // namespace wb
