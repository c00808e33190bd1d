# The C++ tests, the double that they and the Python tests run on, and the C++ benchmarks.
cmake_minimum_required(VERSION 3.24)
project(trt_collectives_tests LANGUAGES CXX)

set(root ${CMAKE_CURRENT_SOURCE_DIR}/../..)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_COMPILE_WARNING_AS_ERROR ON)
set(TRT_COLLECTIVES_PYTHON OFF CACHE BOOL "")
include(${root}/csrc/dependencies.cmake)
add_subdirectory(${root}/csrc product)
include_directories(.)

add_library(core_on_double INTERFACE)
target_link_libraries(core_on_double INTERFACE trt_collectives_sources)
target_sources(core_on_double INTERFACE
  double/control.cpp double/memory.cpp double/mesh.cpp double/nccl.cpp double/streams.cpp)

# On a GPU: the shipped library, with real CUDA and NCCL.
add_executable(gpu_tests harness.cpp core_test.cpp)
target_link_libraries(gpu_tests PRIVATE trt_collectives trt_collectives_gpu)

set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
add_executable(sanitized_tests harness.cpp core_test.cpp fault_test.cpp)
target_link_libraries(sanitized_tests PRIVATE core_on_double)
target_compile_options(sanitized_tests PRIVATE ${sanitizers} -O0 -g1)
target_link_options(sanitized_tests PRIVATE ${sanitizers})

# Loaded first, it stands in for the shipped library of the same name. -Bsymbolic keeps its calls from torch's CUDA.
add_library(library_on_double SHARED)
target_link_libraries(library_on_double PUBLIC trt_collectives_headers PRIVATE core_on_double)
target_link_options(library_on_double PRIVATE LINKER:-Bsymbolic LINKER:--no-undefined)
set_target_properties(library_on_double PROPERTIES OUTPUT_NAME trt_collectives LIBRARY_OUTPUT_DIRECTORY double)

add_executable(kernel_benchmark ${root}/benchmarks/kernel.cpp)
target_link_libraries(kernel_benchmark PRIVATE trt_collectives trt_collectives_gpu)
add_executable(kernel_benchmark_on_double ${root}/benchmarks/kernel.cpp)
target_link_libraries(kernel_benchmark_on_double PRIVATE library_on_double)
target_compile_definitions(kernel_benchmark_on_double PRIVATE ON_DOUBLE)

if(TENSORRT_INCLUDE_DIR)
  add_executable(enqueue_benchmark ${root}/benchmarks/enqueue.cpp driver.cpp)
  target_link_libraries(enqueue_benchmark PRIVATE library_on_double)

  target_sources(sanitized_tests PRIVATE driver.cpp plugin_test.cpp)

  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(pybind11 CONFIG REQUIRED HINTS ${PACKAGE_DIRS} PATH_SUFFIXES pybind11/share/cmake/pybind11)
  pybind11_add_module(plugin_driver NO_EXTRAS driver.cpp driver_module.cpp)
  target_link_libraries(plugin_driver PRIVATE library_on_double)
endif()
