cmake_minimum_required(VERSION 3.18...3.31)
project(hooktrainer LANGUAGES CXX)

option(TRAINER_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
option(TRAINER_EMULATE_AVX512 "Build the 512-bit kernels from AVX2 instructions, to test them" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(SOURCES trainer/native/csrc)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
# On macOS torch brings its own OpenMP runtime, and a second one aborts the process.
if(NOT APPLE)
  find_package(OpenMP COMPONENTS CXX)
endif()

if(TRAINER_SANITIZE)
  add_compile_options(-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

file(GLOB BINDINGS CONFIGURE_DEPENDS ${SOURCES}/bind_*.cpp)
file(GLOB OPERATORS CONFIGURE_DEPENDS ${SOURCES}/operators/*.cpp)
nanobind_add_module(_core NOMINSIZE ${SOURCES}/module.cpp ${BINDINGS})

function(add_kernels isa bytes)
  add_library(${isa} OBJECT ${SOURCES}/kernels.cpp ${SOURCES}/executor.cpp ${OPERATORS})
  target_compile_definitions(${isa} PRIVATE TRAINER_ISA=${isa} TRAINER_BYTES=${bytes})
  target_compile_options(${isa} PRIVATE -ffp-contract=off -fno-math-errno -Wno-psabi ${ARGN})
  if(OpenMP_CXX_FOUND)
    target_link_libraries(${isa} PUBLIC OpenMP::OpenMP_CXX)
  endif()
  target_link_libraries(_core PRIVATE ${isa})
endfunction()

# Narrowest first: the linker keeps the first copy of each standard-library template, and that
# copy must run on every processor that can reach it.
add_kernels(portable 16)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernels(avx2 32 -mavx2 -mfma -mprfchw)
  if(TRAINER_EMULATE_AVX512)
    add_kernels(avx512 64 -mavx2 -mfma)
    target_compile_definitions(_core PRIVATE TRAINER_EMULATE_AVX512)
  else()
    add_kernels(avx512 64 -mavx512f -mfma -mprfchw)
  endif()
endif()

install(TARGETS _core LIBRARY DESTINATION trainer/native)
