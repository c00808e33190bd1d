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

if(NOT "$ENV{TENSORRT_ROOT}" STREQUAL "")
  # No second guess: headers of another version would build a library with the wrong ABI.
  find_path(TENSORRT_INCLUDE_DIR NvInfer.h PATHS $ENV{TENSORRT_ROOT} PATH_SUFFIXES include NO_DEFAULT_PATH NO_CACHE)
else()
  find_path(TENSORRT_INCLUDE_DIR NvInfer.h PATHS /usr/local/tensorrt /opt/tensorrt PATH_SUFFIXES include NO_CACHE)
endif()

if(NOT TENSORRT_INCLUDE_DIR)
  set(severity WARNING)
  if("$ENV{TRT_COLLECTIVES_REQUIRE_PLUGINS}" STREQUAL "1")
    set(severity FATAL_ERROR)
  endif()
  message(${severity}
    "TensorRT's headers (NvInfer.h) were not found, so the TensorRT plugins cannot be built. "
    "Install libnvinfer-headers-dev, or set TENSORRT_ROOT to NVIDIA's TensorRT SDK or to a checkout of "
    "github.com/NVIDIA/TensorRT at the version that you run, and build again.")
endif()
