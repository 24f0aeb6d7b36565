# The kernels, free of Python, so that the tests can also build them for other CPUs and with sanitizers.
add_library(quantkit_kernels OBJECT
  kernel.cpp memory.cpp plan.cpp team.cpp
  isa/detect.cpp isa/portable.cpp
  ops/conv.cpp ops/depthwise.cpp ops/elementwise.cpp ops/layer.cpp ops/pool.cpp ops/tiling.cpp)

# Only these files may use more than the baseline; isa/detect.cpp decides at run time which are called.
function(add_isa name)
  target_sources(quantkit_kernels PRIVATE isa/${name}.cpp)
  set_source_files_properties(isa/${name}.cpp PROPERTIES COMPILE_OPTIONS "${ARGN}")
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|amd64|AMD64)$")
  add_isa(avx2 -mavx2 -mfma)
  add_isa(avx_vnni -mavx2 -mfma)
  add_isa(avx512_vnni -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mfma -mbmi2
          -mprefer-vector-width=512)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  add_isa(neon_dot -march=armv8.2-a+dotprod)
endif()

find_package(Threads REQUIRED)
target_link_libraries(quantkit_kernels PUBLIC Threads::Threads)
target_include_directories(quantkit_kernels PUBLIC .)
target_compile_features(quantkit_kernels PUBLIC cxx_std_20)
# Without contraction every CPU rounds alike. The other two change no value, and let loops vectorise.
target_compile_options(quantkit_kernels PRIVATE
  -ffp-contract=off -fno-math-errno -fno-trapping-math -Wall -Wextra)
set_target_properties(quantkit_kernels PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
