// Runs a .pt2 in libtorch, and checks the outputs. Linking the kernels registers their ops.
#include <ATen/ops/from_blob.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <map>

#include "samples.h"

static std::vector<Bytes> run_model(const char* model_path, std::vector<Sample>& inputs) {
  const std::map<std::string, at::ScalarType> dtypes = {{"float32", at::kFloat},
                                                        {"int64", at::kLong},
                                                        {"int32", at::kInt},
                                                        {"uint8", at::kByte},
                                                        {"bool", at::kBool}};
  std::vector<at::Tensor> tensors;
  for (Sample& x : inputs)
    tensors.push_back(at::from_blob(x.bytes.data(), x.shape, dtypes.at(x.dtype)));
  torch::inductor::AOTIModelPackageLoader loader(model_path);

  std::vector<Bytes> outputs;
  for (const at::Tensor& y : loader.run(tensors))
    outputs.push_back(copy_bytes(y.contiguous().const_data_ptr(), y.nbytes()));
  return outputs;
}

int main(int argc, char** argv) { return run_check(argc, argv, run_model); }
