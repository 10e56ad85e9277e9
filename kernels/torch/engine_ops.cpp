// Ops that query and benchmark the engines.
#include "operators/gemm.h"
#include "torch/tensors.h"

namespace wb {
namespace {

int64_t engine_support_op(int64_t engine_id) { return get_engine_support(engine_id); }

// Runs a microkernel on every thread, on operands that fit in the L1 cache, and returns the
// multiply-accumulate count. Timing it gives this machine's peak throughput. A negative
// int16_accumulation_length selects the float GEMM.
int64_t run_inner_loop_op(int64_t engine_id, int64_t int16_accumulation_length,
                          int64_t repeat_count) {
  WB_REQUIRE(int16_accumulation_length <= 0 || int16_accumulation_length == 2 ||
                 int16_accumulation_length == 4 || int16_accumulation_length == 8,
             "int16_accumulation_length must be 0, 2, 4, 8 or negative, got ",
             int16_accumulation_length, ".");
  const bool is_float = int16_accumulation_length < 0;
  const Engine engine = select_engine(engine_id);
  const Microkernel& microkernel = *engine.microkernel;
  const int64_t thread_count = get_thread_count(), k = is_float ? 96 : 384;
  const int64_t row_count = is_float ? 6 : microkernel.max_rows;
  parallel_for(thread_count, INT32_MAX, [&](Span tasks) {
    const Buffer<float> a(row_count * k), w(k * kStripColumns),
        out(kMaxMicrokernelRows * kStripColumns);
    std::fill_n(a.data(), row_count * k, 1.f);
    std::fill_n(w.data(), k * kStripColumns, 0.f);
    const auto* weights = reinterpret_cast<const int8_t*>(w.data());
    const MicrokernelArgs args{reinterpret_cast<const uint8_t*>(a.data()),
                               k,
                               int(row_count),
                               weights,
                               k * kPanelColumns,
                               kPanelsPerStrip,
                               k,
                               int(int16_accumulation_length),
                               weights,
                               0,
                               reinterpret_cast<int32_t*>(out.data())};
    const MicrokernelScope microkernel_scope(microkernel);
    for (int64_t i = 0; i < repeat_count * tasks.size(); ++i) {
      if (!is_float)
        microkernel.compute_tile(args);
      else
        engine.vector_kernels->compute_float_gemm({a.data(), k}, {w.data(), kStripColumns},
                                                  {row_count, kStripColumns}, k, false,
                                                  {out.data(), kStripColumns});
    }
  });
  return thread_count * repeat_count * row_count * kStripColumns * k;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(workbench, m) {
  m.def("engine_support(int id) -> int");
  m.def("run_inner_loop(int id, int int16_accumulation_length, int repeats) -> int");
}

STABLE_TORCH_LIBRARY_IMPL(workbench, CompositeExplicitAutograd, m) {
  m.impl("engine_support", TORCH_BOX(&engine_support_op));
  m.impl("run_inner_loop", TORCH_BOX(&run_inner_loop_op));
}

}  // namespace wb
