# cmake -B build -DCMAKE_PREFIX_PATH=<a directory with ONNX Runtime's include/ and lib/>
# cmake --build build && build/check MODEL.onnx .
cmake_minimum_required(VERSION 3.20)
project(check LANGUAGES CXX)

find_path(ORT_INCLUDE onnxruntime_cxx_api.h REQUIRED
          PATH_SUFFIXES onnxruntime onnxruntime/core/session)
find_library(ORT_LIBRARY onnxruntime REQUIRED)

add_executable(check main.cpp)
target_compile_features(check PRIVATE cxx_std_17)
target_include_directories(check PRIVATE "${ORT_INCLUDE}")
# A prebuilt runtime may bring a newer C++ library than the compiler's, which it finds as it loads.
target_link_options(check PRIVATE "$<$<PLATFORM_ID:Linux>:LINKER:--allow-shlib-undefined>")
target_link_libraries(check PRIVATE "${ORT_LIBRARY}")
