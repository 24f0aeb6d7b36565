# The kernels, free of Python, so that the tests can also build them for other CPUs and with sanitizers.
function(add_objects target)
  add_library(${target} OBJECT ${ARGN})
  target_include_directories(${target} PUBLIC .)
  target_compile_features(${target} PUBLIC cxx_std_20)
  # Without contraction every CPU rounds alike. The next two change no value, and let loops vectorise.
  target_compile_options(${target} PRIVATE
    -ffp-contract=off -fno-math-errno -fno-trapping-math -Wall -Wextra -Wno-missing-field-initializers)
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
endfunction()

add_objects(quantkit_kernels
  caches.cpp kernel.cpp memory.cpp plan.cpp team.cpp isa/detect.cpp
  layers/block_fc.cpp layers/cells.cpp layers/conv.cpp layers/depthwise.cpp layers/flips.cpp
  layers/gathering.cpp layers/layer.cpp layers/matrix_conv.cpp layers/tiling.cpp layers/winograd.cpp)
add_subdirectory(ops)
find_package(Threads REQUIRED)
target_link_libraries(quantkit_kernels PUBLIC Threads::Threads)

# Only these objects may use more than the baseline; isa/detect.cpp decides at run time which are called.
function(add_isa name sources)
  add_objects(quantkit_${name} ${${sources}})
  target_compile_definitions(quantkit_${name} PRIVATE QK_ISA=${name} QK_ISA_HEADER="isa/${name}.h")
  target_compile_options(quantkit_${name} PRIVATE ${ARGN})
  target_sources(quantkit_kernels INTERFACE $<TARGET_OBJECTS:quantkit_${name}>)
endfunction()
set(VECTORS isa/blocks.cpp isa/dots.cpp isa/loops.cpp isa/winograd.cpp)
set(MATRIX_UNIT isa/matrix.cpp)

# Or the compiler computes the addresses of a tile's rows as a vector, and stalls on taking it apart.
set_source_files_properties(isa/amx_blocks.cpp isa/blocks.cpp isa/dots.cpp isa/matrix.cpp isa/winograd.cpp
  PROPERTIES COMPILE_OPTIONS -fno-tree-slp-vectorize)

add_isa(portable VECTORS)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|amd64|AMD64)$")
  # GCC parks pointers in vector registers, where fetching one back waits behind every queued dot product.
  # It does the same with mask registers, unless it tunes for a CPU that has none.
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    add_compile_options(-mtune-ctrl=^inter_unit_moves_to_vec,^inter_unit_moves_from_vec)
    set(NO_MASK_SPILLS -mtune=haswell)
  endif()
  add_isa(avx2 VECTORS -mavx2 -mfma)
  add_isa(avx_vnni VECTORS -mavx2 -mfma)
  set(AVX512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mbmi2 -mprefer-vector-width=512)
  add_isa(avx512 VECTORS ${AVX512} ${NO_MASK_SPILLS})
  add_isa(avx512_vnni VECTORS ${AVX512} ${NO_MASK_SPILLS} -mavx512vnni)
  set(TILES ${MATRIX_UNIT} isa/amx_blocks.cpp)
  add_isa(amx TILES ${AVX512} -mavx512vnni -mamx-tile -mamx-int8)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  # GCC's first scheduler hoists so many loads that accumulators spill.
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    add_compile_options(-fno-schedule-insns)
  endif()
  add_isa(neon_dot VECTORS -march=armv8.2-a+dotprod)
  add_isa(neon_i8mm MATRIX_UNIT -march=armv8.2-a+dotprod+i8mm)
endif()
