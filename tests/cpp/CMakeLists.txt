# The C++ tests, the fake that they and the Python tests run on, and the C++ benchmarks.
# The default target needs no GPU. The target gpu_programs has those tests and benchmarks that do.
cmake_minimum_required(VERSION 3.24)
project(trt_collectives_tests LANGUAGES CXX)

set(root ${CMAKE_CURRENT_SOURCE_DIR}/../..)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(TRT_COLLECTIVES_PYTHON OFF CACHE BOOL "")
set(SHIPPED_LIBRARY trt_collectives CACHE STRING "A libtrt_collectives.so that is built already; by default, build one")
# The tests use the headers that the product's build has downloaded, and never the network.
set(ENV{TRT_COLLECTIVES_DOWNLOAD_HEADERS} 0)
include(${root}/csrc/dependencies.cmake)
add_subdirectory(${root}/csrc product EXCLUDE_FROM_ALL)
include_directories(.)

set(cases harness.cpp fused_case.cpp shared_device.cpp core_test.cpp fused_test.cpp kernel_test.cpp protocol_test.cpp)
list(APPEND cases attention_case.cpp attention_test.cpp)

# On a GPU: the shipped library, with real CUDA and NCCL.
add_library(on_gpu INTERFACE)
target_link_libraries(on_gpu INTERFACE ${SHIPPED_LIBRARY} trt_collectives_headers trt_collectives_gpu)
# In a checkout the library has no path to NCCL of its own, so the program must load that even if it calls none of it.
target_link_options(on_gpu INTERFACE LINKER:--no-as-needed)
add_executable(gpu_tests EXCLUDE_FROM_ALL ${cases})
target_cuda_sources(gpu_tests ${CMAKE_CURRENT_SOURCE_DIR}/one_launch_test.cu)
target_link_libraries(gpu_tests PRIVATE on_gpu)
target_compile_options(gpu_tests PRIVATE -O1)
add_executable(kernel_benchmark EXCLUDE_FROM_ALL ${root}/benchmarks/kernel.cpp)
target_link_libraries(kernel_benchmark PRIVATE on_gpu)
add_custom_target(gpu_programs DEPENDS gpu_tests kernel_benchmark)

# The shim reaches a slot's mailboxes, which the library does not export, so it is linked from the library's objects.
set(shim_sources timing_shim.cpp shared_device.cpp)
set(shim_libraries Threads::Threads ${CMAKE_DL_LIBS})
get_target_property(kernel_objects trt_collectives SOURCES)
add_library(timing_shim MODULE EXCLUDE_FROM_ALL ${shim_sources} $<TARGET_OBJECTS:trt_collectives>)
target_link_libraries(timing_shim PRIVATE ${kernel_objects} trt_collectives_headers trt_collectives_gpu ${shim_libraries})
target_link_options(timing_shim PRIVATE LINKER:--no-undefined)
add_dependencies(timing_shim trt_collectives)

# On the fake, the kernels' own source is compiled as C++, against the fake's kernels/platform.cuh.
get_target_property(kernels trt_collectives KERNEL_SOURCES)
set(kernel_flags -fno-strict-aliasing -ffp-contract=off)
set_source_files_properties(${kernels} one_launch_test.cu PROPERTIES LANGUAGE CXX COMPILE_OPTIONS "${kernel_flags}")
add_library(fake_headers INTERFACE)
target_include_directories(fake_headers INTERFACE fake/include)
target_link_libraries(fake_headers INTERFACE trt_collectives_headers)
add_library(core_on_fake INTERFACE)
target_link_libraries(core_on_fake INTERFACE trt_collectives_sources)
target_sources(core_on_fake INTERFACE ${kernels}
  fake/clock.cpp fake/control.cpp fake/kernel_faults.cpp fake/kernels.cpp fake/memory.cpp fake/mesh.cpp
  fake/nccl.cpp fake/streams.cpp fake/warp.cpp)

set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
add_library(sanitized_core STATIC)
target_link_libraries(sanitized_core PUBLIC fake_headers PRIVATE core_on_fake)
target_compile_options(sanitized_core PUBLIC ${sanitizers} -O0 -g1)
target_link_options(sanitized_core PUBLIC ${sanitizers})
add_library(sanitized_cases OBJECT ${cases} fault_test.cpp)
target_link_libraries(sanitized_cases PUBLIC sanitized_core)
add_executable(sanitized_tests one_launch_test.cu)
target_link_libraries(sanitized_tests PRIVATE sanitized_cases)

# How tests/local/test_planted_faults.py builds the same tests around a faulty copy of the kernel.
list(JOIN sanitizers " " link_flags)
set(includes "$<TARGET_PROPERTY:sanitized_tests,INCLUDE_DIRECTORIES>")
file(GENERATE OUTPUT planted_fault_compile.txt CONTENT "-std=c++17 $<JOIN:${kernel_flags}, > '-I$<JOIN:${includes},' '-I>'")
file(GENERATE OUTPUT planted_fault_link.txt CONTENT
  "'$<JOIN:$<TARGET_OBJECTS:sanitized_cases>,' '>' '$<TARGET_FILE:sanitized_core>' ${link_flags} -pthread")

# Loaded first, it stands in for the shipped library of the same name. -Bsymbolic keeps its calls from torch's CUDA.
add_library(library_on_fake SHARED)
target_link_libraries(library_on_fake PUBLIC fake_headers PRIVATE core_on_fake)
target_link_options(library_on_fake PRIVATE LINKER:-Bsymbolic LINKER:--no-undefined)
target_compile_options(library_on_fake PRIVATE -O2)
set_target_properties(library_on_fake PROPERTIES OUTPUT_NAME trt_collectives LIBRARY_OUTPUT_DIRECTORY fake)

# They connect some sixty times, which under the sanitizers takes minutes.
add_executable(self_test_tests harness.cpp fused_case.cpp self_test_test.cpp)
target_link_libraries(self_test_tests PRIVATE library_on_fake)
target_compile_options(self_test_tests PRIVATE -O0)

add_library(printing_profiler MODULE printing_profiler.cpp)
target_link_libraries(printing_profiler PRIVATE trt_collectives_headers)

add_library(timing_shim_on_fake MODULE ${shim_sources} $<TARGET_OBJECTS:library_on_fake>)
target_link_libraries(timing_shim_on_fake PRIVATE fake_headers ${shim_libraries})
target_link_options(timing_shim_on_fake PRIVATE LINKER:-Bsymbolic LINKER:--no-undefined)

add_executable(kernel_benchmark_on_fake ${root}/benchmarks/kernel.cpp)
target_link_libraries(kernel_benchmark_on_fake PRIVATE library_on_fake)
target_compile_definitions(kernel_benchmark_on_fake PRIVATE ON_FAKE)

if(TENSORRT_INCLUDE_DIR)
  add_executable(enqueue_benchmark ${root}/benchmarks/enqueue.cpp driver.cpp)
  target_link_libraries(enqueue_benchmark PRIVATE library_on_fake)

  target_sources(sanitized_tests PRIVATE attention_plugin_test.cpp driver.cpp plugin_test.cpp)

  find_package(Python COMPONENTS Interpreter Development.Module)
  find_package(pybind11 CONFIG HINTS ${PACKAGE_DIRS} PATH_SUFFIXES pybind11/share/cmake/pybind11)
  if(Python_FOUND AND pybind11_FOUND)
    pybind11_add_module(plugin_driver NO_EXTRAS driver.cpp driver_module.cpp)
    target_link_libraries(plugin_driver PRIVATE library_on_fake)
  endif()
endif()
