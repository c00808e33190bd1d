# Finds CUDA and NCCL, in Python's packages first, and TensorRT's headers.

find_package(Threads REQUIRED GLOBAL)
find_package(Python COMPONENTS Interpreter)
if(Python_FOUND)
  execute_process(COMMAND ${Python_EXECUTABLE} -c "import sys; print(';'.join(filter(None, sys.path)), end='')"
                  OUTPUT_VARIABLE PACKAGE_DIRS)
endif()
list(TRANSFORM PACKAGE_DIRS APPEND /nvidia/cu13 OUTPUT_VARIABLE cuda_roots)
list(TRANSFORM PACKAGE_DIRS APPEND /nvidia/nccl OUTPUT_VARIABLE nccl_roots)
list(APPEND cuda_roots $ENV{CUDA_HOME} /usr/local/cuda)
list(APPEND nccl_roots $ENV{NCCL_ROOT})

# Nothing is cached: pip's build environments come and go, and headers may be installed later.
find_program(NVCC nvcc HINTS ${cuda_roots} PATH_SUFFIXES bin NO_CACHE REQUIRED)
cmake_path(GET NVCC PARENT_PATH nvcc_dir)
list(PREPEND cuda_roots ${nvcc_dir}/..)
find_path(CUDA_INCLUDE_DIR crt/host_defines.h HINTS ${cuda_roots} PATH_SUFFIXES include NO_CACHE REQUIRED)
find_library(CUDART_LIBRARY NAMES libcudart.so.13 libcudart.so.12 NAMES_PER_DIR HINTS ${cuda_roots}
             PATH_SUFFIXES lib lib64 NO_CACHE REQUIRED)
find_path(NVTX_INCLUDE_DIR nvtx3/nvToolsExt.h HINTS ${cuda_roots} PATH_SUFFIXES include NO_CACHE REQUIRED)
find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${nccl_roots} PATH_SUFFIXES include NO_CACHE REQUIRED)
find_library(NCCL_LIBRARY libnccl.so.2 HINTS ${nccl_roots} PATH_SUFFIXES lib NO_CACHE REQUIRED)
message(STATUS "nvcc: ${NVCC}")
message(STATUS "NCCL: ${NCCL_LIBRARY}")

include(${CMAKE_CURRENT_LIST_DIR}/tensorrt_headers.cmake)
