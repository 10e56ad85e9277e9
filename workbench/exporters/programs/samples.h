// Reads the samples that wb.export wrote, and compares a runtime's outputs with the expected ones.
// samples.txt has a line for sample tensor: its role, file, dtype and sizes. Files are row-major.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <fstream>
#include <iterator>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

struct Sample {
  std::string dtype;
  std::vector<int64_t> shape;
  std::vector<char> bytes;
};

struct Samples {
  double min_sqnr_db = 0;
  std::vector<Sample> inputs, expected;
};

using Bytes = std::vector<char>;

inline Bytes copy_bytes(const void* data, size_t size) {
  return Bytes(static_cast<const char*>(data), static_cast<const char*>(data) + size);
}

inline std::ifstream open_file(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) throw std::runtime_error("cannot read " + path);
  return file;
}

template <class T>
std::vector<double> convert_to_doubles(const Bytes& bytes) {
  std::vector<T> values(bytes.size() / sizeof(T));
  std::memcpy(values.data(), bytes.data(), values.size() * sizeof(T));
  return {values.begin(), values.end()};
}

inline std::vector<double> decode_values(const Bytes& bytes, const std::string& dtype) {
  if (dtype == "float32") return convert_to_doubles<float>(bytes);
  if (dtype == "int64") return convert_to_doubles<int64_t>(bytes);
  if (dtype == "int32") return convert_to_doubles<int32_t>(bytes);
  if (dtype == "uint8" || dtype == "bool") return convert_to_doubles<uint8_t>(bytes);
  throw std::runtime_error("this program does not handle " + dtype);
}

inline Samples read_samples(const std::string& directory) {
  Samples samples;
  std::ifstream manifest = open_file(directory + "/samples.txt");
  for (std::string line; std::getline(manifest, line);) {
    std::istringstream fields(line);
    std::string role, name;
    fields >> role;
    if (role == "floor") {
      fields >> samples.min_sqnr_db;
      continue;
    }
    Sample sample;
    fields >> name >> sample.dtype;
    size_t element_count = 1;
    for (int64_t size; fields >> size; element_count *= size) sample.shape.push_back(size);
    std::ifstream file = open_file(directory + "/" + name);
    sample.bytes.assign(std::istreambuf_iterator<char>(file), {});
    if (decode_values(sample.bytes, sample.dtype).size() != element_count)
      throw std::runtime_error(name + " does not have the size that samples.txt gives");
    (role == "input" ? samples.inputs : samples.expected).push_back(std::move(sample));
  }
  return samples;
}

inline double compute_sqnr_db(const Sample& expected, const Bytes& output) {
  if (output.size() != expected.bytes.size()) return -INFINITY;
  const auto expected_values = decode_values(expected.bytes, expected.dtype);
  const auto actual_values = decode_values(output, expected.dtype);
  double signal = 0, noise = 0;
  for (size_t i = 0; i < expected_values.size(); ++i) {
    if (std::isfinite(expected_values[i])) signal += expected_values[i] * expected_values[i];
    if (expected_values[i] != actual_values[i] &&
        !(std::isnan(expected_values[i]) && std::isnan(actual_values[i])))
      noise += (expected_values[i] - actual_values[i]) * (expected_values[i] - actual_values[i]);
  }
  return noise == 0 ? INFINITY : 10 * std::log10(signal / noise);
}

// Integer outputs count only if there is no float output: a class index flips on a tiny error.
inline bool compare_outputs(const Samples& samples, const std::vector<Bytes>& outputs) {
  bool has_floats = false, is_match = outputs.size() == samples.expected.size();
  for (const Sample& sample : samples.expected) has_floats |= sample.dtype == "float32";
  for (size_t i = 0; i < outputs.size() && i < samples.expected.size(); ++i) {
    const double sqnr_db = compute_sqnr_db(samples.expected[i], outputs[i]);
    std::printf("output %zu: %.1f dB, expected at least %.1f\n", i, sqnr_db, samples.min_sqnr_db);
    if (samples.expected[i].dtype == "float32" || !has_floats)
      is_match &= sqnr_db >= samples.min_sqnr_db;
  }
  return is_match;
}

// `run_model` takes the model's path and the inputs, and returns each output's bytes.
template <class RunModel>
int run_check(int argc, char** argv, RunModel run_model) {
  if (argc != 3) {
    std::fprintf(stderr, "usage: %s MODEL SAMPLES_DIRECTORY\n", argv[0]);
    return 2;
  }
  try {
    Samples samples = read_samples(argv[2]);
    const bool is_match = compare_outputs(samples, run_model(argv[1], samples.inputs));
    std::puts(is_match ? "PASS" : "FAIL");
    return is_match ? 0 : 1;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 2;
  }
}

// The main.cpp of an earlier export calls these names. Exporting again replaces this header but
// keeps that file.
inline Bytes copy_of(const void* data, size_t size) { return copy_bytes(data, size); }

template <class RunModel>
int check(int argc, char** argv, RunModel run_model) {
  return run_check(argc, argv, run_model);
}
