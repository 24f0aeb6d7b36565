cmake_minimum_required(VERSION 3.20)
project(quantkit LANGUAGES CXX)

# Without symlink support, git checks these out as small text files, and the wheel would silently lack them.
file(SIZE "${PROJECT_SOURCE_DIR}/quantkit/capability_matrix.yaml" matrix_size)
if(NOT IS_DIRECTORY "${PROJECT_SOURCE_DIR}/quantkit/backends" OR matrix_size LESS 100)
  message(FATAL_ERROR
    "quantkit/backends and quantkit/capability_matrix.yaml must be symbolic links, but are plain files here. "
    "Clone again with `git clone -c core.symlinks=true`, on a file system that has links.")
endif()
if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang" OR WIN32)
  message(FATAL_ERROR "quantkit's kernels need GCC or Clang on Linux or macOS. On Windows, use WSL.")
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

add_subdirectory(backends/native/src)
nanobind_add_module(_core backends/native/src/module.cpp)
target_link_libraries(_core PRIVATE quantkit_kernels)
install(TARGETS _core LIBRARY DESTINATION quantkit/backends/native)
