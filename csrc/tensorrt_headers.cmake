# Sets TENSORRT_INCLUDE_DIR. No wheel has TensorRT's headers, so they are taken from the first of these that applies:
#   TENSORRT_ROOT                     a folder with include/NvInfer.h; if it has none, the build has no plugins
#   TRT_COLLECTIVES_HEADERS_ARCHIVE   a local copy of the release's source archive
#   the system's headers, if they are of the release's major version
#   those that an earlier build unpacked
#   a download of that archive, on a host with a driver; TRT_COLLECTIVES_DOWNLOAD_HEADERS=1 or 0 overrules that
include_guard(GLOBAL)

# The release in constraints.txt, and the commit of its tag.
set(tensorrt_major 11)
set(tensorrt_release ${tensorrt_major}.1)
if(NOT TRT_COLLECTIVES_HEADERS_URL)
  set(TRT_COLLECTIVES_HEADERS_URL https://github.com/NVIDIA/TensorRT/archive/82d1dca801c8318a5605399d5240780d0679e4e1.tar.gz)
endif()
# GitHub does not promise an archive's bytes, so this pins the files: in include/, `LC_ALL=C sha256sum NvInfer*.h | sha256sum`.
set(tensorrt_headers_sha256 3a2aeda92c07c2686b40b383146d88d288aaf9632e6821094e50f7519a86e3e4)
# Beside the build folders, so that the product and the tests share one download.
cmake_path(SET unpacked_headers NORMALIZE "${CMAKE_CURRENT_LIST_DIR}/../build/tensorrt-${tensorrt_release}")

function(has_pinned_headers result folder)
  file(GLOB names LIST_DIRECTORIES OFF RELATIVE "${folder}" "${folder}/NvInfer*.h")
  set(listing "")
  foreach(name IN LISTS names)
    file(SHA256 "${folder}/${name}" hash)
    string(APPEND listing "${hash}  ${name}\n")
  endforeach()
  string(SHA256 hash "${listing}")
  string(COMPARE EQUAL ${hash} ${tensorrt_headers_sha256} is_pinned)
  set(${result} ${is_pinned} PARENT_SCOPE)
endfunction()

# The next two set TENSORRT_INCLUDE_DIR, or else `problem`.
function(unpack_headers archive origin)
  set(scratch "${CMAKE_CURRENT_BINARY_DIR}/tensorrt-archive")
  file(MAKE_DIRECTORY "${scratch}")
  # file(ARCHIVE_EXTRACT) would end the build on a damaged archive. Here the hash below refuses it.
  execute_process(COMMAND ${CMAKE_COMMAND} -E tar xf "${archive}" "*/include/NvInfer*.h"
                  WORKING_DIRECTORY "${scratch}" OUTPUT_QUIET ERROR_QUIET)
  file(GLOB headers "${scratch}/*/include/NvInfer*.h")
  set(folder "${scratch}/headers")
  file(COPY ${headers} DESTINATION "${folder}")
  has_pinned_headers(is_pinned "${folder}")
  if(is_pinned)
    file(REMOVE_RECURSE "${unpacked_headers}")
    file(COPY "${folder}/" DESTINATION "${unpacked_headers}")
    set(TENSORRT_INCLUDE_DIR "${unpacked_headers}" PARENT_SCOPE)
  else()
    set(problem "${origin} does not hold the headers of TensorRT ${tensorrt_release}" PARENT_SCOPE)
  endif()
  file(REMOVE_RECURSE "${scratch}")
endfunction()

macro(download_headers)
  set(archive "${CMAKE_CURRENT_BINARY_DIR}/tensorrt.tar.gz")
  message(STATUS "Downloading TensorRT's headers from ${TRT_COLLECTIVES_HEADERS_URL}")
  file(DOWNLOAD "${TRT_COLLECTIVES_HEADERS_URL}" "${archive}" TLS_VERIFY ON INACTIVITY_TIMEOUT 30 STATUS status)
  list(POP_FRONT status code)
  if(code EQUAL 0)
    unpack_headers("${archive}" "the download")
  else()
    set(problem "the download failed with ${status} (TRT_COLLECTIVES_DOWNLOAD_HEADERS=0 turns it off)")
  endif()
  file(REMOVE "${archive}")
endmacro()

function(find_system_headers)
  find_path(system_headers NvInfer.h PATHS /usr/local/tensorrt /opt/tensorrt PATH_SUFFIXES include NO_CACHE)
  if(EXISTS "${system_headers}/NvInferVersion.h")
    file(STRINGS "${system_headers}/NvInferVersion.h" is_usable
         REGEX "^#define (TRT_MAJOR_ENTERPRISE|NV_TENSORRT_MAJOR) +${tensorrt_major}( |$)")
    if(is_usable)
      set(TENSORRT_INCLUDE_DIR "${system_headers}" PARENT_SCOPE)
    endif()
  endif()
endfunction()

function(is_download_wanted result)
  set(choice "$ENV{TRT_COLLECTIVES_DOWNLOAD_HEADERS}")
  if(NOT choice MATCHES "^[01]?$")
    message(FATAL_ERROR "TRT_COLLECTIVES_DOWNLOAD_HEADERS must be 0 or 1, not '${choice}'")
  elseif(choice STREQUAL "")
    execute_process(COMMAND nvidia-smi -L RESULT_VARIABLE status OUTPUT_QUIET ERROR_QUIET)
    string(COMPARE EQUAL "${status}" 0 choice)
  endif()
  set(${result} ${choice} PARENT_SCOPE)
endfunction()

function(find_tensorrt_headers)
  set(variable "")
  if(NOT "$ENV{TENSORRT_ROOT}" STREQUAL "")
    # No second guess: headers of another version would build a library with the wrong ABI.
    find_path(TENSORRT_INCLUDE_DIR NvInfer.h PATHS $ENV{TENSORRT_ROOT} PATH_SUFFIXES include NO_DEFAULT_PATH NO_CACHE)
    set(problem "TENSORRT_ROOT ($ENV{TENSORRT_ROOT}) has no include/NvInfer.h")
    set(variable TENSORRT_ROOT)
  elseif(NOT "$ENV{TRT_COLLECTIVES_HEADERS_ARCHIVE}" STREQUAL "")
    set(archive "$ENV{TRT_COLLECTIVES_HEADERS_ARCHIVE}")
    cmake_path(ABSOLUTE_PATH archive BASE_DIRECTORY "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/.." NORMALIZE)
    unpack_headers("${archive}" "${archive}")
    set(variable TRT_COLLECTIVES_HEADERS_ARCHIVE)
  else()
    find_system_headers()
    has_pinned_headers(was_unpacked "${unpacked_headers}")
    is_download_wanted(downloads)
    set(problem "no headers of TensorRT ${tensorrt_major} were found (TRT_COLLECTIVES_DOWNLOAD_HEADERS=1 downloads them)")
    if(NOT TENSORRT_INCLUDE_DIR AND was_unpacked)
      set(TENSORRT_INCLUDE_DIR "${unpacked_headers}")
    elseif(NOT TENSORRT_INCLUDE_DIR AND downloads)
      download_headers()
    endif()
  endif()

  if(TENSORRT_INCLUDE_DIR)
    message(STATUS "TensorRT's headers: ${TENSORRT_INCLUDE_DIR}")
    set(TENSORRT_INCLUDE_DIR "${TENSORRT_INCLUDE_DIR}" PARENT_SCOPE)
    return()
  endif()
  if(NOT variable STREQUAL "")
    string(APPEND problem ", and nothing else is tried while ${variable} is set")
  endif()
  set(severity WARNING)
  if("$ENV{TRT_COLLECTIVES_REQUIRE_PLUGINS}" STREQUAL "1")
    set(severity FATAL_ERROR)
  endif()
  message(${severity}
    "The TensorRT plugins cannot be built: ${problem}. "
    "Set TRT_COLLECTIVES_HEADERS_ARCHIVE to a copy of ${TRT_COLLECTIVES_HEADERS_URL}, or install libnvinfer-headers-dev, "
    "or set TENSORRT_ROOT to NVIDIA's TensorRT SDK, and build again.")
endfunction()

# Unless it was given with -D.
if(NOT TENSORRT_INCLUDE_DIR)
  find_tensorrt_headers()
endif()
