// Runs a sequence of ops in one dispatcher call. workbench/runtime/chain.py writes the bytecode.
#pragma once

#include <cstring>
#include <tuple>
#include <utility>

#include "torch/arguments.h"

namespace wb {

// Tensor ids start at 1: first the inputs, then each result. 0 means None, and a negated id marks a
// tensor's last use. A list is its length followed by its items. A float is its 64 bits.
class ChainInterpreter {
 public:
  ChainInterpreter(const Tensor& code, std::vector<Tensor> inputs)
      : next_(get_data<const int64_t>(code)),
        end_(next_ + code.numel()),
        tensors_(std::make_move_iterator(inputs.begin()), std::make_move_iterator(inputs.end())) {}

  template <class T>
  T read_value() {
    if constexpr (std::is_integral_v<T> || std::is_same_v<T, double>) {
      WB_REQUIRE(
          next_ < end_,
          "The chain's code is truncated: expected another word, got the end of the tensor.");
      std::conditional_t<std::is_integral_v<T>, int64_t, double> word;
      std::memcpy(&word, next_++, sizeof word);
      return T(word);
    } else if constexpr (std::is_same_v<T, OptionalTensor>) {
      const int64_t tensor_id = read_value<int64_t>();
      if (tensor_id >= 0) return tensor_id ? tensors_.at(tensor_id - 1) : std::nullopt;
      return std::exchange(tensors_.at(-(tensor_id + 1)), std::nullopt);
    } else if constexpr (std::is_same_v<T, Tensor>) {
      return read_value<OptionalTensor>().value();
    } else {
      T items;
      const int64_t count = read_value<int64_t>();
      items.reserve(count);
      while (int64_t(items.size()) < count) items.push_back(read_value<typename T::value_type>());
      return items;
    }
  }

  void store_result(Tensor result) { tensors_.emplace_back(std::move(result)); }
  void store_result(std::vector<Tensor> results) {
    for (Tensor& result : results) store_result(std::move(result));
  }

  template <class Result, class... Arguments>
  void call_op(Result (*op)(Arguments...)) {
    // Only brace initialization guarantees that the arguments are read from left to right.
    store_result(std::apply(op, std::tuple<Arguments...>{read_value<Arguments>()...}));
  }

 private:
  const int64_t *next_, *end_;
  std::vector<OptionalTensor> tensors_;
};

template <auto Op>
void run_chain_step(ChainInterpreter& chain) {
  chain.call_op(Op);
}

// A static instance makes an op callable from chains.
struct ChainRegistration {
  ChainRegistration(const char* name, void (*run_step)(ChainInterpreter&));
};

}  // namespace wb
