# What each backend can do. Dispatch, the quantizer, the tests, the report and the docs all read this file,
# and nothing else knows it. docs/capability-matrix.md describes the format.

# An op that reads or writes a 16-bit tensor is in that type's cell, whatever its other tensors are.
dtypes: &integers [uint8, int8, uint16, int16]

# The facts of each op that a kernel's conditions can test, with their possible values.
ops:
  conv: &windowed
    <<: &weighted
      output: [uint8, int8, uint16, int16, float32, int32]
      weights: [int8, uint8]
      weight_zero_point: &flag [false, true]
      residual: [none, uint8, int8, uint16, int16, float32]
      gate: [none, hard_swish, gelu, gelu_tanh]
      accumulator_bound: number
    spatial_dims: number
    grouping: [dense, depthwise, grouped]
    weight_sum: number  # The most that the weights of one sign total in one output channel.
    in_channels: number  # Of a group.
    window: [3x3, other]  # Over the last two axes. 3x3 has a stride of 1 and no dilation.
  conv_transpose: *windowed
  fc: *weighted
  matmul: {output: &any_output [uint8, int8, uint16, int16, float32]}
  attention: {output: *any_output, probabilities: *any_output, masked: *flag, normalized: *flag, dynamic: *flag}
  max_pool: &pooling {spatial_dims: number, dilated: *flag, whole: *flag}
  avg_pool: {<<: *pooling, output: *any_output, reduction: *flag, counts_padding: *flag}
  add: {output: *any_output}
  mul: {output: *any_output}
  lookup: {output: *any_output}
  resize: {output: *any_output, spatial_dims: number, mode: [nearest, linear]}
  concat: {output: *any_output}
  pad: {mode: [constant, edge, reflect, wrap]}
  slice: {}
  copy: {}
  gather: {}
  quantize: {per_axis: *flag}
  dequantize: {per_axis: *flag}
  requantize: {output: *integers}
  compare: {per_axis: *flag}
  softmax: {output: *any_output}
  unnormalized_softmax: {output: *any_output}
  layer_norm: {}
  rms_norm: {}
  gate: {output: *any_output}
  activation: {function: [sigmoid, silu, tanh, hard_sigmoid, leaky_relu, elu, softplus, mish]}
  group_norm: {output: [uint8, int8, float32]}
  arithmetic: {function: [add, subtract, multiply, divide, minimum, maximum, absolute, rint, sqrt]}
  reduce: {}
  from_shapes: {}
  pointwise: {function: [cast, where, fill_nan, add, subtract, multiply, equal, not_equal, less, less_equal]}
  take: {}
  cumsum: {}
  block_fc: {weights: [int4, uint4, int8, uint8], weight_zero_point: *flag, block_size: number, blocks: [single, whole, short]}
  sinusoid: {function: [sin, cos]}
  rotary: {}
  causal_attention: {cached: *flag, masked: *flag}
  cache_append: {}

# The ops that have cells for other types than `dtypes`.
op_dtypes:
  matmul: *any_output
  attention: *any_output
  concat: *any_output
  slice: *any_output
  copy: *any_output
  softmax: &real_to_any [float32, uint16, int16]
  unnormalized_softmax: *real_to_any
  layer_norm: &real [float32]
  rms_norm: *real
  gate: *real_to_any
  activation: *real
  group_norm: *real
  arithmetic: *real
  reduce: *real
  from_shapes: &exact [bool, int32, int64, float32]
  pointwise: *exact
  take: *exact
  cumsum: &indices [int32, int64]
  block_fc: *real
  sinusoid: *real
  rotary: *real
  causal_attention: *real
  cache_append: *real

backends:
  reference: {device: cpu, summary: plain NumPy; the oracle for the others}
  native: {device: cpu, summary: quantkit's own C++ kernels}
  onednn: {device: cpu, summary: the oneDNN library}
  cuda: {device: cuda, summary: "quantkit's own CUDA kernels; compiled and emulated, not run on a GPU in their present form"}

# The order in which backend="auto" tries kernels, the fastest first. docs/onednn.md has the measurement.
auto: ["native.*", "onednn.*"]

# One row is one kernel, which `isas` repeats for each instruction set, as in native.conv.avx2.
# Within a backend, the first row that matches wins.
kernels:
  - id: reference.conv
    op: conv
    dtypes: *integers
    where:
      accumulator_bound: &fits_int32
        max: 2147483647
        reason: the accumulator could overflow int32
  - {id: reference.fc, op: fc, dtypes: *integers, where: {accumulator_bound: *fits_int32}}
  - {id: reference.max_pool, op: max_pool, dtypes: *integers}
  - {id: reference.avg_pool, op: avg_pool, dtypes: *integers}
  - {id: reference.add, op: add, dtypes: *integers}
  - {id: reference.concat, op: concat, dtypes: *any_output}
  - {id: reference.quantize, op: quantize, dtypes: *integers}
  - {id: reference.dequantize, op: dequantize, dtypes: *integers}
  - {id: reference.requantize, op: requantize, dtypes: *integers}
  - {id: reference.compare, op: compare, dtypes: *integers}
  - {id: reference.conv_transpose, op: conv_transpose, dtypes: *integers, where: {accumulator_bound: *fits_int32}}
  - {id: reference.matmul, op: matmul, dtypes: *any_output, tolerance: 1.0e-6}
  - {id: reference.attention, op: attention, dtypes: *any_output, tolerance: 2.0e-6}
  - {id: reference.mul, op: mul, dtypes: *integers}
  - {id: reference.lookup, op: lookup, dtypes: *integers}
  - {id: reference.resize, op: resize, dtypes: *integers}
  - {id: reference.pad, op: pad, dtypes: *integers}
  - {id: reference.slice, op: slice, dtypes: *any_output}
  - {id: reference.copy, op: copy, dtypes: *any_output}
  - {id: reference.gather, op: gather, dtypes: *integers}
  - {id: reference.softmax, op: softmax, dtypes: *real_to_any, tolerance: 1.0e-6}
  - {id: reference.unnormalized_softmax, op: unnormalized_softmax, dtypes: *real_to_any, tolerance: 1.0e-6}
  - {id: reference.layer_norm, op: layer_norm, dtypes: *real, tolerance: 2.0e-6}
  - {id: reference.rms_norm, op: rms_norm, dtypes: *real, tolerance: 2.0e-6}
  - {id: reference.gate, op: gate, dtypes: *real_to_any, tolerance: 1.0e-4}
  - {id: reference.activation, op: activation, dtypes: *real, tolerance: 5.0e-7}
  - {id: reference.group_norm, op: group_norm, dtypes: *real, tolerance: 1.0e-6}
  - {id: reference.arithmetic, op: arithmetic, dtypes: *real, tolerance: 6.0e-8}
  - {id: reference.reduce, op: reduce, dtypes: *real}
  - {id: reference.from_shapes, op: from_shapes, dtypes: *exact}
  - {id: reference.pointwise, op: pointwise, dtypes: *exact}
  - {id: reference.take, op: take, dtypes: *exact}
  - {id: reference.cumsum, op: cumsum, dtypes: *indices}
  - id: reference.block_fc
    <<: &block_fc
      op: block_fc
      dtypes: *real
      tolerance: 1.0e-6
      note: quantizes its input on the fly, to int8 with a scale for each 32 features of a row
      where:
        block_size: {min: 16, reason: "the kernels take 32 features at a time, and would mostly multiply padding"}
  - {id: reference.sinusoid, op: sinusoid, dtypes: *real, tolerance: 3.0e-7}
  - {id: reference.rotary, op: rotary, dtypes: *real, tolerance: 2.0e-7}
  - {id: reference.causal_attention, op: causal_attention, dtypes: *real, tolerance: 2.0e-6}
  - {id: reference.cache_append, op: cache_append, dtypes: *real}

  - id: native.depthwise
    op: conv
    dtypes: *integers
    isas: [avx512_vnni, avx_vnni, avx512, avx2, neon_dot, portable]
    where:
      <<: &native_conv
        accumulator_bound: *fits_int32
        spatial_dims: &planar {max: 2, reason: the native kernels slide windows over one or two axes}
      grouping: {in: [depthwise], reason: this kernel is for depthwise convolutions}
  - {id: native.conv, op: conv, dtypes: *integers, isas: [amx], where: *native_conv}
  - id: native.winograd
    op: conv
    dtypes: *integers
    isas: [avx512_vnni, avx_vnni, avx512, avx2]
    where:
      <<: *native_conv
      weight_sum: {max: 131586, reason: "Winograd's sums are 64 times as large, and could overflow int32"}
      window: {in: [3x3], reason: Winograd's transforms are for 3x3 windows of stride 1}
      grouping: {in: [dense], reason: Winograd's kernel takes no groups}
      in_channels: {min: 16, multiple_of: 4, reason: "the transforms pay only for many channels, and take four at a time"}
      weights: {in: [int8], reason: &plain_weights the transforms read signed bytes with no zero point}
      weight_zero_point: {in: [false], reason: *plain_weights}
  - id: native.conv
    op: conv
    dtypes: *integers
    isas: [avx512_vnni, avx_vnni, avx512, avx2, neon_i8mm, neon_dot, portable]
    where: *native_conv
  - id: native.fc
    op: fc
    dtypes: *integers
    isas: &matrix_isas [amx, avx512_vnni, avx_vnni, avx512, avx2, neon_i8mm, neon_dot, portable]
    where: {accumulator_bound: *fits_int32}
  - id: native.max_pool
    op: max_pool
    dtypes: *integers
    # AVX-VNNI adds only a dot product to AVX2, and plain loops have no use for it.
    isas: &loop_isas [avx512_vnni, avx512, avx2, neon_dot, portable]
    where: {spatial_dims: *planar}
  - {id: native.avg_pool, op: avg_pool, dtypes: *integers, isas: *loop_isas, where: {spatial_dims: *planar}}
  - {id: native.add, op: add, dtypes: *integers, isas: *loop_isas}
  - {id: native.concat, op: concat, dtypes: *any_output, isas: *loop_isas}
  - {id: native.quantize, op: quantize, dtypes: *integers, isas: *loop_isas}
  - {id: native.dequantize, op: dequantize, dtypes: *integers, isas: *loop_isas}
  - {id: native.requantize, op: requantize, dtypes: *integers, isas: *loop_isas}
  - {id: native.compare, op: compare, dtypes: *integers, isas: *loop_isas}
  - {id: native.conv_transpose, op: conv_transpose, dtypes: *integers, isas: *matrix_isas, where: *native_conv}
  - {id: native.matmul, op: matmul, dtypes: *any_output, isas: *matrix_isas, tolerance: 1.0e-6}
  - {id: native.attention, op: attention, dtypes: *any_output, isas: *matrix_isas, tolerance: 2.0e-6}
  - {id: native.mul, op: mul, dtypes: *integers, isas: *loop_isas}
  - {id: native.lookup, op: lookup, dtypes: *integers, isas: *loop_isas}
  - {id: native.resize, op: resize, dtypes: *integers, isas: *loop_isas, where: {spatial_dims: *planar}}
  - {id: native.pad, op: pad, dtypes: *integers, isas: [portable]}
  - {id: native.slice, op: slice, dtypes: *any_output, isas: [portable]}
  - {id: native.copy, op: copy, dtypes: *any_output, isas: *loop_isas}
  - {id: native.gather, op: gather, dtypes: *integers, isas: *loop_isas}
  - {id: native.softmax, op: softmax, dtypes: *real_to_any, isas: *loop_isas, tolerance: 1.0e-6}
  - {id: native.unnormalized_softmax, op: unnormalized_softmax, dtypes: *real_to_any, isas: *loop_isas, tolerance: 1.0e-6}
  - {id: native.layer_norm, op: layer_norm, dtypes: *real, isas: *loop_isas, tolerance: 2.0e-6}
  - {id: native.rms_norm, op: rms_norm, dtypes: *real, isas: *loop_isas, tolerance: 2.0e-6}
  - {id: native.gate, op: gate, dtypes: *real_to_any, isas: *loop_isas, tolerance: 1.0e-4}
  - {id: native.arithmetic, op: arithmetic, dtypes: *real, isas: *loop_isas, tolerance: 6.0e-8}
  - {id: native.reduce, op: reduce, dtypes: *real, isas: *loop_isas}
  - {id: native.activation, op: activation, dtypes: *real, isas: *loop_isas, tolerance: 5.0e-7}
  - {id: native.group_norm, op: group_norm, dtypes: *real, isas: *loop_isas, tolerance: 1.0e-6}
  - {id: native.from_shapes, op: from_shapes, dtypes: *exact, isas: [portable]}
  - {id: native.pointwise, op: pointwise, dtypes: *exact, isas: [portable]}
  - {id: native.take, op: take, dtypes: *exact, isas: [portable]}
  - {id: native.cumsum, op: cumsum, dtypes: *indices, isas: [portable]}
  - {id: native.block_fc, <<: *block_fc, isas: [amx, avx512_vnni, avx_vnni, avx512, avx2, neon_dot, portable]}
  - {id: native.sinusoid, op: sinusoid, dtypes: *real, isas: [portable], tolerance: 3.0e-7}
  - {id: native.rotary, op: rotary, dtypes: *real, isas: [portable], tolerance: 2.0e-7}
  - {id: native.causal_attention, op: causal_attention, dtypes: *real, isas: *loop_isas, tolerance: 2.0e-6}
  - {id: native.cache_append, op: cache_append, dtypes: *real, isas: [portable]}

  - id: onednn.conv
    op: conv
    dtypes: &both [uint8, int8]
    where: &onednn_conv
      <<: &onednn_weighted
        accumulator_bound: *fits_int32
        weights: {in: [int8], reason: oneDNN's convolution takes only int8 weights}
        weight_zero_point: {in: [false], reason: oneDNN's convolution takes no zero point for weights}
        gate:
          in: [none, hard_swish]
          reason: oneDNN's GELU is not bit-exact, and its post-ops cannot fuse the polynomial's multiply-adds
      spatial_dims: &onednn_rank {min: 1, max: 3, reason: oneDNN takes one to three spatial axes}
  - id: onednn.conv_transpose
    op: conv_transpose
    dtypes: *both
    where:
      <<: *onednn_conv
      residual: &unsplit_residual {in: [none], reason: the kernel writes its outputs in another order than the residual's}
  - {id: onednn.fc, op: fc, dtypes: *both, where: *onednn_weighted}
  - {id: onednn.matmul, op: matmul, dtypes: *both}
  - id: onednn.max_pool
    op: max_pool
    dtypes: *both
    where: &onednn_pooling
      spatial_dims: *onednn_rank
      dilated: {in: [false], reason: oneDNN has only its slow reference code for dilated integer pooling}
  - id: onednn.avg_pool
    op: avg_pool
    dtypes: *both
    where:
      <<: *onednn_pooling
      output: {in: [uint8, int8], reason: oneDNN's integer pooling cannot write float32}
  - {id: onednn.add, op: add, dtypes: *both}
  - {id: onednn.concat, op: concat, dtypes: &all [uint8, int8, float32]}
  - {id: onednn.slice, op: slice, dtypes: *all}
  - {id: onednn.copy, op: copy, dtypes: *all}
  - {id: onednn.quantize, op: quantize, dtypes: *both}
  - {id: onednn.dequantize, op: dequantize, dtypes: *both}
  - {id: onednn.requantize, op: requantize, dtypes: *both}

  - id: cuda.conv.depthwise
    op: conv
    dtypes: *integers
    where:
      <<: &cuda_conv
        accumulator_bound: *fits_int32
        spatial_dims: &cuda_three_axes {max: 3, reason: the CUDA kernels address at most three spatial axes}
      grouping: {in: [depthwise], reason: this kernel is for depthwise convolutions}
  - {id: cuda.conv.mma, op: conv, dtypes: *integers, requires: [sm_75], where: *cuda_conv}
  - {id: cuda.conv.dp4a, op: conv, dtypes: *integers, where: *cuda_conv}
  - id: cuda.conv_transpose.mma
    op: conv_transpose
    dtypes: *integers
    requires: [sm_75]
    where: &cuda_conv_transpose {<<: *cuda_conv, residual: *unsplit_residual}
  - {id: cuda.conv_transpose.dp4a, op: conv_transpose, dtypes: *integers, where: *cuda_conv_transpose}
  - {id: cuda.fc.mma, op: fc, dtypes: *integers, requires: [sm_75], where: {accumulator_bound: *fits_int32}}
  - {id: cuda.fc.dp4a, op: fc, dtypes: *integers, where: {accumulator_bound: *fits_int32}}
  - {id: cuda.matmul.mma, op: matmul, dtypes: *both, requires: [sm_75]}
  - {id: cuda.matmul.dp4a, op: matmul, dtypes: *both}
  - {id: cuda.matmul.float, op: matmul, dtypes: *real, tolerance: 1.0e-6}
  - {id: cuda.matmul.wide, op: matmul, dtypes: &wide [uint16, int16]}
  - id: cuda.attention.mma
    op: attention
    dtypes: *both
    requires: [sm_75]
    where:
      probabilities:
        in: [uint8, int8]
        reason: &fused_on_tensor_cores the fused kernel multiplies only 8-bit values, on tensor cores
      dynamic: {in: [false], reason: the fused kernel takes no scale for each query and key}
  - {id: cuda.max_pool, op: max_pool, dtypes: *integers, where: {spatial_dims: *cuda_three_axes}}
  - {id: cuda.avg_pool, op: avg_pool, dtypes: *integers, where: {spatial_dims: *cuda_three_axes}}
  - {id: cuda.add, op: add, dtypes: *integers}
  - {id: cuda.mul, op: mul, dtypes: *integers}
  - {id: cuda.lookup, op: lookup, dtypes: *integers}
  - {id: cuda.resize, op: resize, dtypes: *integers, where: {spatial_dims: *cuda_three_axes}}
  - {id: cuda.concat, op: concat, dtypes: *any_output}
  - {id: cuda.pad, op: pad, dtypes: *integers}
  - {id: cuda.slice, op: slice, dtypes: *any_output}
  - {id: cuda.copy, op: copy, dtypes: *any_output}
  - {id: cuda.gather, op: gather, dtypes: *integers}
  - {id: cuda.quantize, op: quantize, dtypes: *integers}
  - {id: cuda.dequantize, op: dequantize, dtypes: *integers}
  - {id: cuda.requantize, op: requantize, dtypes: *integers}
  - {id: cuda.compare, op: compare, dtypes: *integers}
  - {id: cuda.softmax, op: softmax, dtypes: *real_to_any, tolerance: 1.0e-6}
  - {id: cuda.unnormalized_softmax, op: unnormalized_softmax, dtypes: *real_to_any, tolerance: 1.0e-6}
  - {id: cuda.layer_norm, op: layer_norm, dtypes: *real, tolerance: 2.0e-6}
  - {id: cuda.rms_norm, op: rms_norm, dtypes: *real, tolerance: 2.0e-6}
  - {id: cuda.gate, op: gate, dtypes: *real_to_any, tolerance: 1.0e-4}
  - {id: cuda.activation, op: activation, dtypes: *real, tolerance: 5.0e-7}
  - {id: cuda.arithmetic, op: arithmetic, dtypes: *real, tolerance: 6.0e-8}
  - {id: cuda.reduce, op: reduce, dtypes: *real}
  - {id: cuda.from_shapes, op: from_shapes, dtypes: *exact}
  - {id: cuda.pointwise, op: pointwise, dtypes: *exact}
  - {id: cuda.take, op: take, dtypes: *exact}
  - {id: cuda.cumsum, op: cumsum, dtypes: *indices}
  - {id: cuda.block_fc.mma, <<: *block_fc, requires: [sm_75]}
  - {id: cuda.block_fc.dp4a, <<: *block_fc}
  - {id: cuda.sinusoid, op: sinusoid, dtypes: *real, tolerance: 3.0e-7}
  - {id: cuda.rotary, op: rotary, dtypes: *real, tolerance: 2.0e-7}
  - {id: cuda.causal_attention, op: causal_attention, dtypes: *real, tolerance: 2.0e-6}
  - {id: cuda.cache_append, op: cache_append, dtypes: *real}

# Every cell without a kernel, and why.
gaps:
  - backend: onednn
    op: [conv, conv_transpose, fc, matmul, attention, max_pool, avg_pool, add, mul, lookup, resize, concat, pad,
      slice, copy, gather, quantize, dequantize, requantize, compare, softmax, unnormalized_softmax, gate]
    dtypes: *wide
    reason: oneDNN has no 16-bit integer type
  - backend: onednn
    op: matmul
    dtypes: *real
    reason: &other_order oneDNN sums floats in another order, so it is not bit-exact
  - backend: onednn
    op: mul
    dtypes: *both
    reason: oneDNN's binary primitive takes no zero points, so both inputs would have to become floats first
  - {backend: onednn, op: lookup, dtypes: *both, reason: &no_primitive oneDNN has no such primitive}
  - backend: onednn
    op: resize
    dtypes: *both
    reason: oneDNN's resampling has its own coordinates and rounding, so it is not bit-exact
  - {backend: onednn, op: pad, dtypes: *both, reason: *no_primitive}
  - {backend: onednn, op: gather, dtypes: *both, reason: *no_primitive}
  - {backend: onednn, op: compare, dtypes: *both, reason: oneDNN has no boolean tensors}
  - {backend: onednn, op: softmax, dtypes: *real, reason: *other_order}
  - {backend: onednn, op: unnormalized_softmax, dtypes: *real, reason: *other_order}
  - {backend: onednn, op: layer_norm, dtypes: *real, reason: *other_order}
  - {backend: onednn, op: rms_norm, dtypes: *real, reason: *other_order}
  - {backend: onednn, op: attention, dtypes: *all, reason: *other_order}
  - {backend: onednn, op: gate, dtypes: *real, reason: oneDNN's own hard-swish and GELU are not bit-exact}
  - {backend: onednn, op: activation, dtypes: *real, reason: oneDNN's own exponential and tanh are not bit-exact}
  - {backend: onednn, op: group_norm, dtypes: *real, reason: *other_order}
  - backend: onednn
    op: arithmetic
    dtypes: *real
    reason: oneDNN has fast code for only some ways to broadcast, and its minimum and maximum can lose a NaN
  - {backend: onednn, op: reduce, dtypes: *real, reason: oneDNN's minimum and maximum can lose a NaN}
  - backend: onednn
    op: from_shapes
    dtypes: *exact
    reason: &no_masks oneDNN has neither boolean nor int64 tensors, so masks and position ids are made outside it
  - {backend: onednn, op: pointwise, dtypes: *exact, reason: *no_masks}
  - {backend: onednn, op: take, dtypes: *exact, reason: *no_primitive}
  - {backend: onednn, op: cumsum, dtypes: *indices, reason: *no_primitive}
  - backend: onednn
    op: block_fc
    dtypes: *real
    reason: oneDNN 3.2 has neither 4-bit weights nor a scale for each block of features
  - {backend: onednn, op: [sinusoid, rotary, cache_append], dtypes: *real, reason: *no_primitive}
  - {backend: onednn, op: causal_attention, dtypes: *real, reason: *other_order}
  - {backend: cuda, op: attention, dtypes: [uint16, int16, float32], reason: *fused_on_tensor_cores}
  - {backend: cuda, op: group_norm, dtypes: *real, reason: the CUDA kernels normalize only along the last axis}

# Limits on shapes. Only a run shows that one is broken, and it then falls back to the float engine.
limits:
  empty: {reason: kernels take no empty tensor}
  rank:
    ops: [matmul, attention, softmax, unnormalized_softmax]
    reason: matmul takes no vector, and softmax no scalar
  broadcast:
    ops: [conv, conv_transpose, fc, layer_norm, rms_norm, gate, activation]
    reason: a fused residual, scale or bias may not broadcast the result to a larger shape
  own_keys:
    ops: [causal_attention]
    reason: causal_attention takes a key and a value of each query's size for it, and broadcasts no mask
  resized_axes: {ops: [resize], reason: resize keeps the batch and the channels as they are}
  integer_depth:
    ops: [matmul, attention]
    max: 33025
    reason: a longer sum of 8-bit products could overflow int32
  tensor_values:
    backend: cuda
    max: 2147418112
    reason: the CUDA kernels index with 32 bits, so a larger tensor is an error

# Other runtimes that `quantize` can write for. `rules` is what a runtime asks of a file, and a row is a QDQ
# pattern that it keeps in integers.
targets:
  onnxruntime:
    summary: ONNX Runtime's CPU provider
    proof: tested in ONNX Runtime
    default_gap: quantkit has no QDQ pattern for it that ONNX Runtime runs in int8
    rules:
      activations: *both
      reduce_range: &saturating [dense, grouped]  # Depthwise kernels widen before they add.
      dynamic_weights: int8  # The type that its VNNI kernels take.
    gaps:
      - backend: onnxruntime
        op: matmul
        dtypes: &int8 [int8]
        reason: without VNNI, ONNX Runtime's product of two int8 activations saturates
    kernels:
      - id: onnxruntime.QLinearConv
        op: conv
        dtypes: *both
        where:
          output: &quantized {in: [uint8, int8], reason: ONNX Runtime runs it in float unless its result is quantized}
          residual: &unfused {in: [none], reason: ONNX Runtime does not fuse a residual Add}
          gate: &ungated {in: [none], reason: ONNX Runtime does not fuse this activation}
          accumulator_bound: *fits_int32
      - id: onnxruntime.QGemm
        op: fc
        dtypes: *both
        where: {residual: *unfused, gate: *ungated, accumulator_bound: *fits_int32}
      - id: onnxruntime.MatMulNBits
        op: block_fc
        dtypes: *real
        where:
          block_size: {in: [16, 32, 64, 128, 256], reason: "ONNX Runtime has kernels for blocks of 16, 32, 64, 128 and 256"}
      - id: onnxruntime.MatMulNBits.per_filter
        op: block_fc
        dtypes: *real
        where: {blocks: {in: [single], reason: otherwise a filter must have one scale}}
      - {id: onnxruntime.QLinearMatMul, op: matmul, dtypes: [uint8]}
      - {id: onnxruntime.QLinearMul, op: mul, dtypes: *both, where: {output: *quantized}}
      - {id: onnxruntime.Gather, op: gather, dtypes: *both}
      - {id: onnxruntime.Slice, op: slice, dtypes: *both}
      - id: onnxruntime.Resize
        op: resize
        dtypes: *both
        where:
          output: *quantized
          mode: {in: [nearest], reason: ONNX Runtime interpolates in float}
      - id: onnxruntime.MaxPool
        op: max_pool
        dtypes: *both
        where: {whole: {in: [false], reason: ONNX Runtime has no integer GlobalMaxPool}}
      - id: onnxruntime.QLinearAveragePool
        op: avg_pool
        dtypes: *both
        where:
          output: *quantized
          dilated: {in: [false], reason: ONNX Runtime's integer pooling has no dilation}
          reduction: {in: [false], reason: ONNX Runtime has no integer ReduceMean}
      - {id: onnxruntime.QLinearAdd, op: add, dtypes: *both, where: {output: *quantized}}
      - {id: onnxruntime.QLinearConcat, op: concat, dtypes: *both}
      - {id: onnxruntime.QuantizeLinear, op: quantize, dtypes: *both}
      - {id: onnxruntime.DequantizeLinear, op: dequantize, dtypes: *both}

  openvino:
    summary: OpenVINO's CPU plug-in
    proof: tested in OpenVINO
    default_gap: quantkit has no QDQ pattern for it that OpenVINO runs in int8
    rules:
      modes: [static, weight_only]
      filters_first: true  # Or it expands a tied output layer to float.
      activations: &uint8 [uint8]  # With int8, release 2026.5 gives wrong results after a Concat.
      reduce_range: *saturating
    kernels:
      - id: openvino.Convolution
        op: conv
        dtypes: *uint8
        where:
          <<: &openvino_conv
            accumulator_bound: *fits_int32
            residual: {in: [none, float32], reason: OpenVINO fuses a residual Add only if both of its inputs are quantized}
          grouping: {in: [dense, depthwise], reason: this row is for dense and depthwise convolutions}
      - id: openvino.Convolution.grouped
        op: conv
        dtypes: *uint8
        where: {<<: *openvino_conv, spatial_dims: {max: 2, reason: OpenVINO 2026.5 pads some grouped 3-D convolutions wrongly}}
      - {id: openvino.FullyConnected, op: fc, dtypes: *uint8, where: &sums {accumulator_bound: *fits_int32}}
      - id: openvino.FullyConnected.compressed
        op: block_fc
        dtypes: *real
        where:
          blocks: {in: [single, whole], reason: OpenVINO refuses a file with a short last block}
          block_size: {multiple_of: 8, reason: "OpenVINO 2026.5 expands the smallest blocks to float, and misreads odd ones"}
      - id: openvino.FullyConnected.per_filter
        op: block_fc
        dtypes: *real
        where:
          blocks: {in: [single], reason: otherwise a filter must have one scale}
          weights: {in: [int8], reason: only int8 is tested with one scale for a filter}
      - {id: openvino.Gather, op: gather, dtypes: *int8}  # The table's type.
      - {id: openvino.StridedSlice, op: slice, dtypes: *uint8}
      - id: openvino.Interpolate
        op: resize
        dtypes: *uint8
        where: {mode: {in: [nearest], reason: OpenVINO interpolates in float}}
      - id: openvino.Pooling.max
        op: max_pool
        dtypes: *uint8
        where: {dilated: &undilated {in: [false], reason: OpenVINO pools in float with a dilation}}
      - id: openvino.Pooling.average
        op: avg_pool
        dtypes: *uint8
        where:
          dilated: *undilated
          counts_padding: {in: [false], reason: "OpenVINO 2026.5 pads with the integer 0, not with the zero point"}
      - {id: openvino.Eltwise, op: add, dtypes: *uint8}
      - {id: openvino.Concatenation, op: concat, dtypes: *uint8}
      - {id: openvino.FakeQuantize, op: quantize, dtypes: *uint8}
      - {id: openvino.Convert, op: dequantize, dtypes: *uint8}
    gaps:
      - {backend: openvino, op: conv_transpose, dtypes: *uint8, reason: OpenVINO runs it in float if its input has a zero point}
      - backend: openvino
        op: matmul
        dtypes: *uint8
        reason: OpenVINO runs float attention as one kernel, which a Q inside it would break up

  tensorrt:
    summary: NVIDIA TensorRT
    proof: checked against its rules, not run
    default_gap: quantkit has no QDQ pattern for it that TensorRT is known to run in int8
    rules:
      modes: [static]
      activations: *int8
      symmetric: true
      bias: float32
      bare_integers: false
      max_opset: 20
    kernels:
      - {id: tensorrt.Convolution, op: conv, dtypes: *int8, where: *sums}
      - {id: tensorrt.Deconvolution, op: conv_transpose, dtypes: *int8, where: *sums}
      - {id: tensorrt.MatrixMultiply, op: fc, dtypes: *int8, where: *sums}
      - id: tensorrt.Pooling.max
        op: max_pool
        dtypes: *int8
        where: &tensorrt_pooling
          spatial_dims: {min: 2, max: 3, reason: TensorRT pools over two or three axes}
          dilated: {in: [false], reason: TensorRT's pooling has no dilation}
      - {id: tensorrt.Pooling.average, op: avg_pool, dtypes: *int8, where: *tensorrt_pooling}
      - {id: tensorrt.ElementWise, op: add, dtypes: *int8}
      - {id: tensorrt.Concatenation, op: concat, dtypes: *int8}
      - {id: tensorrt.Quantize, op: quantize, dtypes: *int8, where: {per_axis: &one_scale {in: [false], reason: an activation has one scale}}}
      - {id: tensorrt.Dequantize, op: dequantize, dtypes: *int8, where: {per_axis: *one_scale}}
    gaps:
      - {backend: tensorrt, op: gather, dtypes: *int8, reason: TensorRT reads an int8 constant only through a DQ}

  qnn:
    summary: Qualcomm's NPU, through ONNX Runtime's QNN provider
    proof: tested on Qualcomm's x86 emulator, not on a device
    default_gap: quantkit has no QDQ pattern for it that QNN runs in integers
    rules:
      modes: [static]
      activations: &unsigned [uint8, uint16]
      placement: everywhere
      bare_integers: false  # It also confuses the layouts of weights that a Conv and a ConvTranspose share.
      min_opset: 21  # It takes GELU only as one node, and 16 bits.
      second_operand: uint8  # It would convert a uint16 one itself, and lose a bit more.
      min_range: 1.0e-4
      fixed_ranges: {Sigmoid: [0.0, 1.0], Tanh: [-1.0, 1.0]}
    kernels:
      - id: qnn.Conv
        op: conv
        dtypes: *unsigned
        where: &qnn_conv
          <<: &qnn_weighted
            output: &unsigned_output {in: [uint8, uint16], reason: QNN runs it in integers only if its result is quantized}
            residual: {in: [none], reason: QNN needs a Q before a residual Add}
            gate: {in: [none], reason: QNN needs a Q before this activation}
            accumulator_bound: *fits_int32
          spatial_dims: &qnn_axes {max: 2, reason: only one and two spatial axes are tested on QNN}
      - {id: qnn.ConvTranspose, op: conv_transpose, dtypes: *unsigned, where: *qnn_conv}
      - {id: qnn.FullyConnected, op: fc, dtypes: *unsigned, where: *qnn_weighted}
      - {id: qnn.MatMul, op: matmul, dtypes: *unsigned, where: &qnn_output {output: *unsigned_output}}
      - {id: qnn.Add, op: add, dtypes: *unsigned, where: *qnn_output}
      - {id: qnn.Mul, op: mul, dtypes: *unsigned, where: *qnn_output}
      - {id: qnn.Concat, op: concat, dtypes: *unsigned, where: *qnn_output}
      - id: qnn.MaxPool
        op: max_pool
        dtypes: *unsigned
        where: &qnn_pooling
          spatial_dims: *qnn_axes
          dilated: {in: [false], reason: QNN's pooling has no dilation}
      - {id: qnn.AveragePool, op: avg_pool, dtypes: *unsigned, where: {<<: [*qnn_pooling, *qnn_output]}}
      - {id: qnn.Resize, op: resize, dtypes: *unsigned, where: {<<: *qnn_output, spatial_dims: *qnn_axes}}
      - id: qnn.Pad
        op: pad
        dtypes: *unsigned
        where: {mode: {in: [constant, edge, reflect], reason: QNN does not wrap}}
      - {id: qnn.Slice, op: slice, dtypes: *unsigned}
      - {id: qnn.Clip, op: requantize, dtypes: *unsigned, nodes: [Relu, Clip]}
      - id: qnn.activation
        op: lookup
        dtypes: *unsigned
        nodes: [Sigmoid, Tanh, HardSigmoid, HardSwish, Gelu, LeakyRelu, Elu, Abs, Neg]
      - {id: qnn.arithmetic, op: arithmetic, dtypes: *unsigned, nodes: [Add, Sub, Mul, Div, Min, Max, PRelu]}
      - {id: qnn.Rearrange, op: copy, dtypes: *unsigned, nodes: [DepthToSpace, SpaceToDepth]}
      - {id: qnn.Softmax, op: softmax, dtypes: *unsigned, nodes: [Softmax]}
      - {id: qnn.LayerNorm, op: layer_norm, dtypes: [uint16], nodes: [LayerNormalization]}
      - {id: qnn.Gather, op: gather, dtypes: *unsigned, nodes: [Gather]}
      - {id: qnn.Quantize, op: quantize, dtypes: *unsigned, where: {per_axis: *one_scale}}
      - {id: qnn.Dequantize, op: dequantize, dtypes: *unsigned, where: {per_axis: *one_scale}}
    gaps:
      - {backend: qnn, op: layer_norm, dtypes: [uint8], reason: 8 bits cannot hold the outliers that a normalization reads}
