# cmake -B build -DCMAKE_PREFIX_PATH=<libtorch, or the torch package's directory in site-packages>
# cmake --build build && build/check MODEL.pt2 .
cmake_minimum_required(VERSION 3.20)
project(check LANGUAGES CXX)

# torch's own CMake package would demand nvcc in a CUDA build.
find_path(TORCH_INCLUDE ATen/ATen.h REQUIRED)
find_library(TORCH torch REQUIRED)
find_library(TORCH_CPU torch_cpu REQUIRED)
find_library(C10 c10 REQUIRED)
file(GLOB KERNELS "${CMAKE_CURRENT_SOURCE_DIR}/workbench_kernels.*")

add_executable(check main.cpp)
target_compile_features(check PRIVATE cxx_std_20)
target_include_directories(check SYSTEM PRIVATE "${TORCH_INCLUDE}")
# Only the model calls the kernels and libtorch, so the linker would drop them.
target_link_options(check PRIVATE "$<$<PLATFORM_ID:Linux>:LINKER:--no-as-needed>")
target_link_libraries(check PRIVATE "${KERNELS}" "${TORCH}" "${TORCH_CPU}" "${C10}")
