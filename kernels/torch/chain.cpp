#include "torch/chain.h"

namespace wb {
namespace {

struct ChainOp {
  const char* name;
  void (*run_step)(ChainInterpreter&);
};

std::vector<ChainOp>& get_chain_ops() {
  static std::vector<ChainOp> chain_ops;
  return chain_ops;
}

// Returns the opcode of the op with this name, or -1.
int64_t chain_number_op(std::string name) {
  for (size_t i = 0; i < get_chain_ops().size(); ++i)
    if (name == get_chain_ops()[i].name) return int64_t(i);
  return -1;
}

// `code` holds the step count, each step's opcode and arguments, and the list of tensors to return.
std::vector<Tensor> chain_op(Tensor code, std::vector<Tensor> inputs) {
  ChainInterpreter chain(code = to_contiguous(std::move(code)), std::move(inputs));
  for (int64_t step_count = chain.read_value<int64_t>(); step_count > 0; --step_count)
    get_chain_ops().at(chain.read_value<int64_t>()).run_step(chain);
  return chain.read_value<std::vector<Tensor>>();
}

}  // namespace

ChainRegistration::ChainRegistration(const char* name, void (*run_step)(ChainInterpreter&)) {
  get_chain_ops().push_back({name, run_step});
}

STABLE_TORCH_LIBRARY_FRAGMENT(workbench, m) {
  m.def("chain_number(str name) -> int");
  m.def("chain(Tensor code, Tensor[] inputs) -> Tensor[]");
}

STABLE_TORCH_LIBRARY_IMPL(workbench, CompositeExplicitAutograd, m) {
  m.impl("chain_number", TORCH_BOX(&chain_number_op));
}

STABLE_TORCH_LIBRARY_IMPL(workbench, CPU, m) { m.impl("chain", TORCH_BOX(&chain_op)); }

}  // namespace wb
