# cmake -B build -DCMAKE_PREFIX_PATH=<the executorch package's directory, in site-packages>
# cmake --build build && build/check MODEL.pte .
cmake_minimum_required(VERSION 3.28)
project(check LANGUAGES CXX)

find_package(executorch CONFIG REQUIRED)

add_executable(check main.cpp)
target_compile_features(check PRIVATE cxx_std_17)
target_link_libraries(check PRIVATE executorch::runtime executorch::backend_xnnpack
                      executorch::kernels_optimized executorch::kernels_quantized)
