cmake_minimum_required(VERSION 3.20)
project(replay LANGUAGES CXX)

add_subdirectory(../../../../backends/native/src kernels)
add_executable(replay replay.cpp)
target_link_libraries(replay PRIVATE quantkit_kernels)

# So that any CPU with AVX-512 VNNI tests the AMX kernels.
if(TARGET quantkit_amx)
  target_include_directories(quantkit_amx BEFORE PRIVATE emulated)
  target_compile_definitions(quantkit_kernels PRIVATE QUANTKIT_EMULATED_AMX)
endif()
