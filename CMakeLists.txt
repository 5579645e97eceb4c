cmake_minimum_required(VERSION 3.18...3.31)
project(legendretron_fast LANGUAGES CXX)

option(LF_WERROR "Treat compiler warnings as errors" OFF)
option(LF_SANITIZE "Build with AddressSanitizer and UBSan" OFF)

if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(FATAL_ERROR "The kernels use vector extensions: build with GCC or Clang")
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(OpenMP COMPONENTS CXX)

add_library(lf_flags INTERFACE)
target_include_directories(lf_flags INTERFACE csrc)
target_compile_options(lf_flags INTERFACE -Wall -Wextra -ffp-contract=fast -fno-math-errno)
if(OpenMP_CXX_FOUND)
  target_link_libraries(lf_flags INTERFACE OpenMP::OpenMP_CXX)
else()
  message(WARNING "OpenMP was not found: the kernels will use one thread")
endif()
if(LF_WERROR)
  target_compile_options(lf_flags INTERFACE -Werror)
endif()
if(LF_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_compile_options(lf_flags INTERFACE ${sanitizers} -O1 -g1)
  target_link_options(lf_flags INTERFACE ${sanitizers})
endif()

# csrc/*.cpp is compiled once, and csrc/simd/*.cpp once for each instruction set.
file(GLOB common CONFIGURE_DEPENDS csrc/*.cpp)
file(GLOB kernels CONFIGURE_DEPENDS csrc/simd/*.cpp)
nanobind_add_module(_cpu NOMINSIZE NB_SUPPRESS_WARNINGS ${common})
target_link_libraries(_cpu PRIVATE lf_flags)

function(add_instruction_set name)
  add_library(lf_${name} OBJECT ${kernels})
  set_target_properties(lf_${name} PROPERTIES POSITION_INDEPENDENT_CODE ON
                                              CXX_VISIBILITY_PRESET hidden)
  target_compile_definitions(lf_${name} PRIVATE LF_ISA=${name})
  target_compile_options(lf_${name} PRIVATE ${ARGN})
  target_link_libraries(lf_${name} PRIVATE lf_flags)
  target_sources(_cpu PRIVATE $<TARGET_OBJECTS:lf_${name}>)
endfunction()

# Narrowest first: of an inline function that several objects define, the linker keeps the first.
add_instruction_set(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_instruction_set(avx2 -mavx2 -mfma -mf16c)
  add_instruction_set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
  target_compile_definitions(_cpu PRIVATE LF_X86)
endif()

install(TARGETS _cpu LIBRARY DESTINATION legendretron_fast)
