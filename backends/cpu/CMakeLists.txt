cmake_minimum_required(VERSION 3.18...3.31)
project(ferrule_cpu LANGUAGES CXX)

option(FERRULE_SANITIZE "Build with AddressSanitizer and UBSan" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)
include(CheckCXXCompilerFlag)

# Bit-identical logits need every rounding to be the one that the source asks for.
set(flags -O2 -ffp-contract=off -fno-math-errno -Wall -Wextra)
if(FERRULE_SANITIZE)
  list(APPEND flags -O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS
  csrc/adapter_op.cpp csrc/attention_op.cpp csrc/experts_op.cpp csrc/isa.cpp csrc/machine.cpp
  csrc/matrix.cpp csrc/module.cpp csrc/ops.cpp csrc/matmul_op.cpp csrc/pooling_ops.cpp
  csrc/program.cpp csrc/recurrent_ops.cpp csrc/sampler.cpp csrc/team.cpp)
target_compile_options(_native PRIVATE ${flags})
target_link_libraries(_native PRIVATE Threads::Threads)

# The one kernel source, compiled once for each instruction set. isa.cpp picks at run time.
function(add_kernels isa)
  add_library(${isa} OBJECT csrc/kernels/kernels.cpp)
  target_compile_options(${isa} PRIVATE ${flags} ${ARGN})
  target_compile_definitions(${isa} PRIVATE FERRULE_ISA=${isa})
  target_compile_definitions(_native PRIVATE FERRULE_HAS_${isa})
  target_link_libraries(_native PRIVATE ${isa})
endfunction()

add_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64" AND NOT CMAKE_OSX_ARCHITECTURES MATCHES "arm")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_kernels(avx2 ${avx2})
  add_kernels(avx512 ${avx512})
  add_kernels(avx512_vnni ${avx512} -mavx512vnni)
  check_cxx_compiler_flag(-mavx512bf16 compiler_has_bf16)
  if(compiler_has_bf16)
    add_kernels(avx512_bf16 ${avx512} -mavx512vnni -mavx512bf16)
  endif()
else()
  set(neon_dot -march=armv8.2-a+dotprod)
  check_cxx_compiler_flag(${neon_dot} compiler_has_dot)
  if(compiler_has_dot)
    add_kernels(neon_dot ${neon_dot})
  endif()
endif()

install(TARGETS _native LIBRARY DESTINATION ferrule_cpu)

# The module links nanobind and the hash map that it bundles, so the wheel carries their notices.
if(SKBUILD)
  file(GLOB_RECURSE nanobind_licence "${NB_DIR}-*.dist-info/LICENSE")
  if(NOT nanobind_licence)
    message(FATAL_ERROR "${NB_DIR} has no licence file beside it: install nanobind with pip")
  endif()
  install(FILES ${nanobind_licence} DESTINATION "${SKBUILD_METADATA_DIR}/licenses/nanobind")

  # The hash map's notice is only in the first comment of its header.
  file(READ "${NB_DIR}/ext/robin_map/include/tsl/robin_map.h" header)
  string(FIND "${header}" "#ifndef" length)
  string(SUBSTRING "${header}" 0 ${length} notice)
  file(WRITE "${CMAKE_BINARY_DIR}/robin_map/LICENSE" "${notice}")
  install(DIRECTORY "${CMAKE_BINARY_DIR}/robin_map" DESTINATION "${SKBUILD_METADATA_DIR}/licenses")
endif()
