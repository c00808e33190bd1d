cmake_minimum_required(VERSION 3.24)
project(trt_collectives LANGUAGES CXX)

option(TRT_COLLECTIVES_PYTHON "Build the Python module" ON)
set(TRT_COLLECTIVES_ARCHITECTURES 80 90 100 120 CACHE STRING "Compute capabilities to build the kernels for")

include(dependencies.cmake)
include(nvcc.cmake)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

add_library(trt_collectives_headers INTERFACE)
target_include_directories(trt_collectives_headers INTERFACE ${CMAKE_CURRENT_SOURCE_DIR})
target_include_directories(trt_collectives_headers SYSTEM INTERFACE ${CUDA_INCLUDE_DIR} ${NCCL_INCLUDE_DIR} ${NVTX_INCLUDE_DIR})
target_compile_options(trt_collectives_headers INTERFACE -Wall -Wextra -Wpedantic)

add_library(trt_collectives_gpu INTERFACE)
target_link_libraries(trt_collectives_gpu INTERFACE ${NCCL_LIBRARY} ${CUDART_LIBRARY})

# The tests build these sources a second time, against their fake of CUDA and NCCL.
add_library(trt_collectives_sources INTERFACE)
target_link_libraries(trt_collectives_sources INTERFACE trt_collectives_headers Threads::Threads ${CMAKE_DL_LIBS})
target_sources(trt_collectives_sources INTERFACE
  core/ballot.cpp core/gpu_share.cpp core/kernel_check.cpp core/rehearsal.cpp core/self_test.cpp
  core/c_interface.cpp core/call.cpp core/collective.cpp core/communicator.cpp core/connections.cpp
  core/epilogue.cpp core/error.cpp core/launcher.cpp core/peer_memory.cpp core/staging.cpp core/timeline.cpp
  core/watchdog.cpp core/windows.cpp kernels/binding.cpp kernels/geometry.cpp kernels/size_rule.cpp)
target_sources(trt_collectives_sources INTERFACE
  kernels/attention/call.cpp kernels/attention/layer.cpp kernels/attention/plan.cpp)
if(TENSORRT_INCLUDE_DIR)
  target_include_directories(trt_collectives_headers SYSTEM INTERFACE ${TENSORRT_INCLUDE_DIR})
  target_sources(trt_collectives_sources INTERFACE
    plugins/attention_plugin.cpp plugins/base.cpp plugins/creator.cpp plugins/fields.cpp plugins/plugin.cpp)
else()
  target_sources(trt_collectives_sources INTERFACE plugins/absent.cpp)
endif()

set(kernels kernels/all_reduce.cu kernels/epilogue.cu kernels/peer_pointers.cu kernels/sum_pieces.cu)
list(APPEND kernels kernels/attention/attention.cu kernels/hold.cu kernels/mark.cu)
list(TRANSFORM kernels PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/)
add_library(trt_collectives SHARED)
set_target_properties(trt_collectives PROPERTIES KERNEL_SOURCES "${kernels}")
target_cuda_sources(trt_collectives ${kernels})
target_link_libraries(trt_collectives PUBLIC trt_collectives_headers PRIVATE trt_collectives_sources trt_collectives_gpu)
# TensorRT unloads a plugin library with its registry, but the watchdog's thread may still run.
target_link_options(trt_collectives PRIVATE LINKER:--no-undefined LINKER:-z,nodelete)
set_target_properties(trt_collectives PROPERTIES
  INSTALL_RPATH "$ORIGIN/../../nvidia/nccl/lib;$ORIGIN/../../nvidia/cu13/lib")
install(TARGETS trt_collectives LIBRARY DESTINATION lib)
install(FILES include/trt_collectives.h DESTINATION include)

if(TRT_COLLECTIVES_PYTHON)
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(pybind11 CONFIG REQUIRED HINTS ${PACKAGE_DIRS} PATH_SUFFIXES pybind11/share/cmake/pybind11)
  pybind11_add_module(_cpp NO_EXTRAS python/attention.cpp python/engine_log.cpp python/module.cpp)
  target_link_libraries(_cpp PRIVATE trt_collectives ${CMAKE_DL_LIBS})
  set_target_properties(_cpp PROPERTIES INSTALL_RPATH "$ORIGIN/lib")
  install(TARGETS _cpp LIBRARY DESTINATION .)
endif()
