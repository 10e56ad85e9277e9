// Runs a .pte in ExecuTorch, and checks the outputs.
#include <executorch/extension/module/module.h>
#include <executorch/extension/tensor/tensor.h>

#include <map>

#include "samples.h"

using executorch::aten::ScalarType;
using executorch::aten::SizesType;
namespace extension = executorch::extension;

static std::vector<Bytes> run_model(const char* model_path, std::vector<Sample>& inputs) {
  const std::map<std::string, ScalarType> dtypes = {{"float32", ScalarType::Float},
                                                    {"int64", ScalarType::Long},
                                                    {"int32", ScalarType::Int},
                                                    {"uint8", ScalarType::Byte},
                                                    {"bool", ScalarType::Bool}};
  std::vector<extension::TensorPtr> tensors;  // owns the tensors that `values` refers to
  std::vector<executorch::runtime::EValue> values;
  for (Sample& x : inputs) {
    std::vector<SizesType> sizes(x.shape.begin(), x.shape.end());
    tensors.push_back(extension::from_blob(x.bytes.data(), sizes, dtypes.at(x.dtype)));
    values.emplace_back(tensors.back());
  }
  extension::Module module(model_path);
  const auto result = module.forward(values);
  if (!result.ok())
    throw std::runtime_error("ExecuTorch error " + std::to_string(uint32_t(result.error())));

  std::vector<Bytes> outputs;
  for (const auto& y : *result)
    outputs.push_back(copy_bytes(y.toTensor().const_data_ptr(), y.toTensor().nbytes()));
  return outputs;
}

int main(int argc, char** argv) { return run_check(argc, argv, run_model); }
