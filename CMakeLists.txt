# The CPU backend's extension. pip runs this through scikit-build-core, and `make extension` runs it directly.
cmake_minimum_required(VERSION 3.18)
project(moefuse LANGUAGES CXX)

option(MOEFUSE_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(OpenMP REQUIRED)
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

# A compiler that fuses multiplies and adds on its own may round two copies of one loop differently.
set(flags -ffp-contract=off -Wall -Wextra -Wno-uninitialized -Wno-maybe-uninitialized)  # GCC 12 finds those in its own AVX-512 header
if(MOEFUSE_SANITIZE)
  list(APPEND flags -O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
else()
  list(APPEND flags -O2)
endif()

nanobind_add_module(_kernels NOMINSIZE NOSTRIP NB_SUPPRESS_WARNINGS csrc/module.cpp csrc/layer.cpp csrc/linear.cpp
                    csrc/routing.cpp csrc/decoder.cpp)
target_compile_options(_kernels PRIVATE ${flags})
target_link_libraries(_kernels PRIVATE OpenMP::OpenMP_CXX)

# Compiles the kernels of that folder, with the further arguments as flags.
function(add_kernels name folder)
  add_library(${name} OBJECT csrc/${folder}/kernels.cpp)
  target_compile_definitions(${name} PRIVATE KERNELS=${name}_kernels)
  target_compile_options(${name} PRIVATE ${flags} ${ARGN})
  target_link_libraries(_kernels PRIVATE ${name})
endfunction()

add_kernels(baseline kernels)
add_kernels(baseline_integer integer)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  target_compile_definitions(_kernels PRIVATE MOEFUSE_X86)
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_kernels(avx2 kernels ${avx2})
  add_kernels(avx2_integer integer ${avx2})
  add_kernels(avx512 kernels ${avx512})
  add_kernels(vnni_integer integer ${avx512} -mavx512vnni)
elseif(CMAKE_SYSTEM_NAME STREQUAL "Linux" AND CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64")
  target_compile_definitions(_kernels PRIVATE MOEFUSE_ARM)
  add_kernels(dotprod_integer integer -march=armv8.2-a+dotprod)
endif()

install(TARGETS _kernels LIBRARY DESTINATION moefuse/backends/cpu)
