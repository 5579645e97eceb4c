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

add_library(lf_flags INTERFACE)
target_include_directories(lf_flags INTERFACE csrc)
target_compile_options(lf_flags INTERFACE -Wall -Wextra -ffp-contract=fast -fno-math-errno)
if(LF_WERROR)
  target_compile_options(lf_flags INTERFACE -Werror)
endif()
if(LF_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_compile_options(lf_flags INTERFACE ${sanitizers} -O1 -g1)
  target_link_options(lf_flags INTERFACE ${sanitizers})
endif()

# csrc/*.cpp is compiled once, and csrc/simd/*.cpp once for each instruction set and precision.
file(GLOB common CONFIGURE_DEPENDS csrc/*.cpp)
file(GLOB kernels CONFIGURE_DEPENDS csrc/simd/*.cpp)
nanobind_add_module(_cpu NOMINSIZE NB_SUPPRESS_WARNINGS ${common})
# No OpenMP: csrc/runtime.cpp finds the runtime that torch has loaded.
target_link_libraries(_cpu PRIVATE lf_flags ${CMAKE_DL_LIBS})

function(add_instruction_set name)
  foreach(real float double)
    set(target lf_${name}_${real})
    add_library(${target} OBJECT ${kernels})
    set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE ON
                                               CXX_VISIBILITY_PRESET hidden)
    target_compile_definitions(${target} PRIVATE LF_ISA=${name} LF_REAL=${real})
    target_compile_options(${target} PRIVATE ${ARGN})
    target_link_libraries(${target} PRIVATE lf_flags)
    target_sources(_cpu PRIVATE $<TARGET_OBJECTS:${target}>)
  endforeach()
endfunction()

# Narrowest first: of an inline function that several objects define, the linker keeps the first.
add_instruction_set(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_instruction_set(avx2 -mavx2 -mfma -mf16c)
  add_instruction_set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
  target_compile_definitions(_cpu PRIVATE LF_X86)
endif()

install(TARGETS _cpu LIBRARY DESTINATION legendretron_fast)
