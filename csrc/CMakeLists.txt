cmake_minimum_required(VERSION 3.24)
project(trt_collectives LANGUAGES CXX)

option(TRT_COLLECTIVES_PYTHON "Build the Python module" ON)
set(TRT_COLLECTIVES_ARCHITECTURES 80 90 100 120 CACHE STRING "Compute capabilities to build the kernel for")

include(dependencies.cmake)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

add_library(trt_collectives_headers INTERFACE)
target_include_directories(trt_collectives_headers INTERFACE ${CMAKE_CURRENT_SOURCE_DIR})
target_include_directories(trt_collectives_headers SYSTEM INTERFACE ${CUDA_INCLUDE_DIR} ${NCCL_INCLUDE_DIR})
target_compile_options(trt_collectives_headers INTERFACE -Wall -Wextra -Wpedantic)

add_library(trt_collectives_gpu INTERFACE)
target_link_libraries(trt_collectives_gpu INTERFACE ${NCCL_LIBRARY} ${CUDART_LIBRARY})

# The tests build these sources a second time, against their double of CUDA and NCCL.
add_library(trt_collectives_sources INTERFACE)
target_link_libraries(trt_collectives_sources INTERFACE trt_collectives_headers Threads::Threads)
target_sources(trt_collectives_sources INTERFACE
  core/c_interface.cpp core/call.cpp core/collective.cpp core/communicator.cpp core/connections.cpp
  core/error.cpp core/launcher.cpp core/staging.cpp core/timeline.cpp core/watchdog.cpp)
if(TENSORRT_INCLUDE_DIR)
  target_include_directories(trt_collectives_headers SYSTEM INTERFACE ${TENSORRT_INCLUDE_DIR})
  target_sources(trt_collectives_sources INTERFACE plugins/creator.cpp plugins/fields.cpp plugins/plugin.cpp)
else()
  target_sources(trt_collectives_sources INTERFACE plugins/absent.cpp)
endif()

# nvcc is called directly because CMake's CUDA support does not accept the layout of the PyPI packages.
foreach(architecture IN LISTS TRT_COLLECTIVES_ARCHITECTURES)
  list(APPEND gencode -gencode=arch=compute_${architecture},code=sm_${architecture})
  set(newest ${architecture})
endforeach()
add_custom_command(
  OUTPUT sum_pieces.o
  COMMAND ${NVCC} -c ${CMAKE_CURRENT_SOURCE_DIR}/core/sum_pieces.cu -o sum_pieces.o -MD -MF sum_pieces.d
          -ccbin ${CMAKE_CXX_COMPILER} -std=c++17 -O3 -Xcompiler=-fPIC,-fvisibility=hidden
          $<$<BOOL:${CMAKE_COMPILE_WARNING_AS_ERROR}>:-Werror=all-warnings>
          ${gencode} -gencode=arch=compute_${newest},code=compute_${newest}
          -I${CMAKE_CURRENT_SOURCE_DIR} -isystem ${NCCL_INCLUDE_DIR}
  DEPENDS core/sum_pieces.cu
  DEPFILE sum_pieces.d
  COMMAND_EXPAND_LISTS VERBATIM)

add_library(trt_collectives SHARED ${CMAKE_CURRENT_BINARY_DIR}/sum_pieces.o)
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
  pybind11_add_module(_native NO_EXTRAS python/module.cpp)
  target_link_libraries(_native PRIVATE trt_collectives ${CMAKE_DL_LIBS})
  set_target_properties(_native PROPERTIES INSTALL_RPATH "$ORIGIN/lib")
  install(TARGETS _native LIBRARY DESTINATION .)
endif()
