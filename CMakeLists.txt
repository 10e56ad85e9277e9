cmake_minimum_required(VERSION 3.20)
project(workbench_kernels LANGUAGES NONE)

# With no compiler the package installs, and runs on the reference engine. With one, any error is
# fatal. check_language also rejects a compiler whose flags or headers are broken, hence --version.
include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  unset(CMAKE_CXX_COMPILER CACHE)
  execute_process(COMMAND c++ --version RESULT_VARIABLE exit_status OUTPUT_QUIET ERROR_QUIET)
  if(NOT exit_status EQUAL 0 AND NOT DEFINED ENV{CXX})
    message(WARNING "No C++ compiler was found, so only the slow reference engine is installed.")
    install(CODE "")
    return()
  endif()
endif()
enable_language(CXX)
include(CheckCXXSourceCompiles)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

# torch's own CMake package would add its OpenMP runtime and, in a CUDA build, demand nvcc.
if(NOT TORCH_DIR)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
    OUTPUT_VARIABLE TORCH_DIR OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  file(TO_CMAKE_PATH "${TORCH_DIR}" TORCH_DIR)
endif()
find_library(TORCH_CPU torch_cpu PATHS "${TORCH_DIR}/lib" REQUIRED NO_DEFAULT_PATH NO_CACHE)

file(GLOB sources CONFIGURE_DEPENDS
  kernels/microkernels/portable/*.cpp kernels/runtime/*.cpp kernels/operators/*.cpp
  kernels/torch/*.cpp)
add_library(workbench_kernels SHARED ${sources})
target_include_directories(workbench_kernels PRIVATE kernels)
target_include_directories(workbench_kernels SYSTEM PRIVATE "${TORCH_DIR}/include")
target_compile_definitions(workbench_kernels PRIVATE TORCH_TARGET_VERSION=0x020a000000000000 NOMINMAX)
target_link_libraries(workbench_kernels PRIVATE "${TORCH_CPU}")
set_target_properties(workbench_kernels PROPERTIES PREFIX "")

# Engines are bit-identical only if the compiler does not contract multiplies and adds into FMAs.
if(CMAKE_CXX_COMPILER_ID STREQUAL "MSVC")
  target_compile_options(workbench_kernels PRIVATE /fp:precise /Zc:lambda /bigobj)
elseif(MSVC)
  target_compile_options(workbench_kernels PRIVATE /clang:-ffp-contract=off)
else()
  target_compile_options(workbench_kernels PRIVATE -ffp-contract=off -fno-math-errno)
endif()

# Adds SOURCES from kernels/microkernels/${architecture}, compiled with FLAGS, and defines WB_${name},
# if the compiler can build the statement PROBE after the declarations in ${probe_preamble}.
function(add_instruction_set name)
  cmake_parse_arguments(PARSE_ARGV 1 ARG "" "MSVC;PROBE" "FLAGS;SOURCES")
  if(CMAKE_CXX_COMPILER_ID STREQUAL "MSVC")
    set(ARG_FLAGS ${ARG_MSVC})
  endif()
  list(JOIN ARG_FLAGS " " CMAKE_REQUIRED_FLAGS)
  check_cxx_source_compiles("${probe_preamble}\n int main() { ${ARG_PROBE}; }" HAVE_${name})
  if(HAVE_${name})
    list(TRANSFORM ARG_SOURCES PREPEND kernels/microkernels/${architecture}/)
    target_sources(workbench_kernels PRIVATE ${ARG_SOURCES})
    set_source_files_properties(${ARG_SOURCES} PROPERTIES COMPILE_OPTIONS "${ARG_FLAGS}")
    target_compile_definitions(workbench_kernels PRIVATE WB_${name})
  endif()
endfunction()

set(avx2_flags -mavx2 -mfma)
set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
check_cxx_source_compiles(
  "#if !(defined(__x86_64__) || defined(_M_X64)) || defined(_M_ARM64EC)
   #error
   #endif
   int main() {}" TARGETS_X86)
if(TARGETS_X86)
  set(architecture x86)
  set(probe_preamble "#include <immintrin.h>\n __m256i y; __m512i z;")
  target_sources(workbench_kernels PRIVATE kernels/microkernels/x86/cpu_features.cpp)
  add_instruction_set(AVX2 FLAGS ${avx2_flags} MSVC /arch:AVX2
    PROBE "y = _mm256_maddubs_epi16(y, y)" SOURCES gemm_avx2.cpp vector_avx2.cpp)
  add_instruction_set(AVX_VNNI FLAGS ${avx2_flags} -mavxvnni MSVC /arch:AVX2
    PROBE "y = _mm256_dpbusd_avx_epi32(y, y, y)" SOURCES gemm_avx_vnni.cpp)
  add_instruction_set(AVX512_VNNI FLAGS ${avx512_flags} MSVC /arch:AVX512
    PROBE "z = _mm512_dpbusd_epi32(z, z, z)" SOURCES gemm_avx512_vnni.cpp vector_avx512.cpp)
  add_instruction_set(AMX FLAGS ${avx512_flags} -mamx-tile -mamx-int8 MSVC /arch:AVX512
    PROBE "_tile_dpbusd(0, 1, 2)" SOURCES gemm_amx.cpp)
endif()

check_cxx_source_compiles(
  "#if !defined(__aarch64__) || defined(__ARM_BIG_ENDIAN) || defined(_MSC_VER)
   #error
   #endif
   int main() {}" TARGETS_ARM)
if(TARGETS_ARM)
  set(architecture arm)
  set(probe_preamble "#include <arm_neon.h>\n int32x4_t s; int8x16_t w; uint8x16_t a;")
  # GCC's first scheduling pass hoists so many loads that the accumulators spill.
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    set(scheduling_flags -fno-schedule-insns)
  endif()
  target_sources(workbench_kernels PRIVATE kernels/microkernels/arm/cpu_features.cpp)
  add_instruction_set(NEON FLAGS ${scheduling_flags}
    PROBE "s = vaddq_s32(s, s)" SOURCES gemm_neon.cpp vector_neon.cpp)
  add_instruction_set(DOTPROD FLAGS ${scheduling_flags} -march=armv8.2-a+dotprod
    PROBE "s = vdotq_s32(s, w, w)" SOURCES gemm_dotprod.cpp)
  add_instruction_set(I8MM FLAGS ${scheduling_flags} -march=armv8.2-a+i8mm
    PROBE "s = vusmmlaq_s32(s, a, w)" SOURCES gemm_i8mm.cpp)
endif()

install(TARGETS workbench_kernels LIBRARY DESTINATION workbench/lib RUNTIME DESTINATION workbench/lib)
