cmake_minimum_required(VERSION 3.20)
project(replay LANGUAGES CXX)

add_subdirectory(../../../../backends/native/src kernels)
add_executable(replay replay.cpp)
target_link_libraries(replay PRIVATE quantkit_kernels)
