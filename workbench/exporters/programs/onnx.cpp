// Runs a .onnx in ONNX Runtime, with its default settings, and checks the outputs.
#include <onnxruntime_cxx_api.h>

#include <filesystem>
#include <map>

#include "samples.h"

static std::vector<Bytes> run_model(const char* model_path, std::vector<Sample>& inputs) {
  const std::map<std::string, ONNXTensorElementDataType> dtypes = {
      {"float32", ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT},
      {"int64", ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64},
      {"int32", ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32},
      {"uint8", ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8},
      {"bool", ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL}};
  Ort::Env environment;
  environment.DisableTelemetryEvents();
  Ort::Session session(environment, std::filesystem::path(model_path).c_str(),
                       Ort::SessionOptions());
  const auto memory = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);

  Ort::IoBinding binding(session);
  const std::vector<std::string> input_names = session.GetInputNames();
  for (size_t i = 0; i < inputs.size(); ++i) {
    Sample& x = inputs[i];
    binding.BindInput(input_names.at(i).c_str(),
                      Ort::Value::CreateTensor(memory, x.bytes.data(), x.bytes.size(),
                                               x.shape.data(), x.shape.size(), dtypes.at(x.dtype)));
  }
  for (const std::string& name : session.GetOutputNames()) binding.BindOutput(name.c_str(), memory);
  session.Run(Ort::RunOptions(), binding);

  std::vector<Bytes> outputs;
  for (const Ort::Value& y : binding.GetOutputValues())
    outputs.push_back(copy_bytes(y.GetTensorRawData(), y.GetTensorSizeInBytes()));
  return outputs;
}

int main(int argc, char** argv) { return run_check(argc, argv, run_model); }
