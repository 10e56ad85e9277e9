// workbench/engines/reference.py defines what this op computes.
#include "operators/batched_gemm.h"
#include "torch/tensors.h"

namespace wb {
namespace {

MatrixBatch view_matrix_batch(const Tensor& tensor) {
  return {get_data<const int8_t>(tensor), tensor.size(1), tensor.stride(0), tensor.stride(1),
          tensor.size(2) > 1 ? tensor.stride(2) : 1};
}

Tensor batched_sums_op(Tensor a, Tensor b, int64_t engine_id) {
  WB_REQUIRE(
      has_dtype<int8_t>(a) && has_dtype<int8_t>(b) && a.dim() == 3 && b.dim() == 3 &&
          a.size(0) == b.size(0) && a.size(2) == b.size(2),
      "Expected int8 tensors of shapes [batch, m, k] and [batch, n, k], got a: ", get_dtype_name(a),
      " ", get_sizes(a), " and b: ", get_dtype_name(b), " ", get_sizes(b), ".");
  if (a.stride(2) != 1) a = to_contiguous(std::move(a));
  if (b.stride(2) != 1 && b.stride(1) != 1) b = to_contiguous(std::move(b));
  Tensor out = allocate_tensor<int32_t>({a.size(0), a.size(1), b.size(1)});
  if (out.numel())
    run_batched_gemm(*select_engine(engine_id).microkernel, a.size(0), a.size(2),
                     view_matrix_batch(a), view_matrix_batch(b), get_data<int32_t>(out));
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(workbench, m) {
  m.def("batched_sums(Tensor a, Tensor b, int engine) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(workbench, CPU, m) {
  m.impl("batched_sums", TORCH_BOX(&batched_sums_op));
}

}  // namespace wb
