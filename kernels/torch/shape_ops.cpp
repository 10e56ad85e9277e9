// The shape check that an exported program runs on each input.
#include <string>

#include "torch/tensors.h"

namespace wb {
namespace {

struct SizeBounds {
  int64_t min_size, max_size;  // max_size is -1 for no limit
};

SizeBounds parse_size_bounds(const Sizes& bounds, size_t axis) {
  return {bounds[2 * axis], bounds[2 * axis + 1]};
}

// Returns a contiguous copy, so that no use of the input can be scheduled before the check.
Tensor require_shape_op(Tensor x, Sizes bounds) {
  const Sizes sizes = get_sizes(x);
  STD_TORCH_CHECK(2 * sizes.size() == bounds.size(), "This model takes an input with ",
                  bounds.size() / 2, " dimensions, got ", sizes.size(), ".");
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    const auto [min_size, max_size] = parse_size_bounds(bounds, axis);
    STD_TORCH_CHECK(sizes[axis] >= min_size && (max_size < 0 || sizes[axis] <= max_size),
                    "This model takes sizes from ", min_size, " to ",
                    max_size < 0 ? "any" : std::to_string(max_size), " on axis ", axis, ", got ",
                    sizes[axis], ". Export it again with an example of that size.");
  }
  return torch::stable::clone(torch::stable::contiguous(x));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(workbench, m) {
  m.def("require_shape(Tensor x, int[] bounds) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(workbench, CPU, m) {
  m.impl("require_shape", TORCH_BOX(&require_shape_op));
}

}  // namespace wb
