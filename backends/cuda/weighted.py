"""Launches of conv and fc: kernels/gemm_*.cu and kernels/depthwise.cu."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from quantkit.backends.cuda.device import Device, Entry
from quantkit.backends.cuda.elementwise import copy_into, dense
from quantkit.backends.cuda.packing import NARROW_TAP, SMALL_TILE, WIDE_TAP, Packed, pack_depthwise, pack_gemm
from quantkit.backends.cuda.plan import Launch, Launches, Step, constant
from quantkit.backends.cuda.structs import Decoder, Encoder, Geometry, ceil_div
from quantkit.backends.cuda.tensors import Order, Tensor, channels_last
from quantkit.backends.encoding import INTEGER_RANGES
from quantkit.backends.operators import Conv, Fc, Shape, Weighted
from quantkit.backends.window import Window

_LARGE_TILE = 128
_DEPTHWISE_THREAD_PIXELS = 2
_POINTWISE = Window((1,), (1,), (1,), ((0, 0),))


class Image(NamedTuple):
    data: Tensor
    padding: Tensor
    taps: Tensor
    geometry: Geometry


class Epilogue(NamedTuple):
    out: Tensor
    residual: Tensor | None
    bias: Tensor
    multipliers: Tensor
    residual_decoder: Decoder
    encoder: Encoder
    channels: int


class GemmArguments(NamedTuple):
    x: Image
    weights: Tensor
    epilogue: Epilogue
    steps: int
    columns: int
    group_columns: int
    group_outputs: int
    group_inputs: int


class DepthwiseArguments(NamedTuple):
    x: Image
    weights: Tensor
    epilogue: Epilogue
    steps: int


GemmEntries = Mapping[tuple[str, int, int], Entry]
"""By activation type, tile size and bytes to a tap."""


def _gemm_entries(name: str, *variants: tuple[int, int]) -> GemmEntries:
    return {
        (dtype, tile, tap): Entry(
            f"{name}.cu", f"{name}_{dtype}_tile{tile}_tap{tap}", GemmArguments, 2 * tile
        )
        for dtype in INTEGER_RANGES
        for tile, tap in variants
    }


MMA = _gemm_entries("gemm_mma", (_LARGE_TILE, WIDE_TAP), (SMALL_TILE, WIDE_TAP), (SMALL_TILE, NARROW_TAP))
DP4A = _gemm_entries("gemm_dp4a", (SMALL_TILE, WIDE_TAP), (SMALL_TILE, NARROW_TAP))
DEPTHWISE = {
    (dtype, tap): Entry("depthwise.cu", f"depthwise_{dtype}_tap{tap}", DepthwiseArguments)
    for dtype in INTEGER_RANGES
    for tap in (WIDE_TAP, NARROW_TAP)
}


class _Layer:
    """A layer's constants on the card. It keeps no `op`, so that the host can free the weights."""

    def __init__(self, device: Device, op: Weighted, packed: Packed) -> None:
        self.groups, self.group_inputs, self.tap_bytes = packed.groups, packed.group_inputs, packed.tap_bytes
        self.weights = constant(device, packed.weights)
        self.dtype, self.out_channels, self._out_dtype = op.dtype, op.out_channels, op.out_dtype
        self._window = op.window if isinstance(op, Conv) else None
        self._residual_decoder = Decoder.of(op.residual, op.out) if op.residual else Decoder(0, 0, 0)
        self._encoder = Encoder.of(op.out, op.clip)
        self._taps = constant(device, packed.taps)
        self._bias = constant(device, packed.bias)
        self._multipliers = constant(device, packed.multipliers)
        self._padding = constant(device, np.full(WIDE_TAP, op.x.zero_point, op.dtype))

    def operands(self, launches: Launches, inputs: Sequence[Tensor], shape: Shape) -> tuple[Image, Epilogue]:
        (x, *residual), rank = inputs, len(shape)
        channels = self.groups * self.group_inputs
        if self._window:
            order, geometry = (
                channels_last(rank),
                Geometry.of(self._window.place(x.shape), shape[0], channels),
            )
        else:  # An fc is a pointwise conv on one line of pixels.
            axes = _POINTWISE.place((1, channels, math.prod(shape[:-1])))
            order, geometry = range(rank), Geometry.of(axes, 1, channels)
        epilogue = Epilogue(
            out=Tensor.empty(shape, self._out_dtype, order),
            residual=dense(launches, residual[0].broadcast_to(shape), order) if residual else None,
            bias=self._bias,
            multipliers=self._multipliers,
            residual_decoder=self._residual_decoder,
            encoder=self._encoder,
            channels=self.out_channels,
        )
        return Image(self._pixels(launches, x, order), self._padding, self._taps, geometry), epilogue

    def _pixels(self, launches: Launches, x: Tensor, order: Order) -> Tensor:
        """`x` with its channels last, and every tap on an aligned address."""
        x = x.transpose(order).split_last(self.groups)
        if x.is_dense() and x.aligned and x.shape[-1] == self.group_inputs:
            return x
        # The extra channels stay unwritten, since their weights are zero.
        padded = Tensor.empty((*x.shape[:-1], self.group_inputs), x.dtype)
        copy_into(launches, padded.narrow(len(x.shape) - 1, 0, x.shape[-1]), x)
        return padded


def gemm(entries: GemmEntries, device: Device, op: Conv | Fc) -> Step:
    window, groups = (op.window, op.groups) if isinstance(op, Conv) else (_POINTWISE, 1)
    layer = _Layer(device, op, pack_gemm(op, window, groups))
    steps, columns, _ = layer.weights.shape
    group_columns, group_outputs = columns // layer.groups, op.out_channels // layer.groups
    large_fits = (op.dtype, _LARGE_TILE, layer.tap_bytes) in entries and group_columns % _LARGE_TILE == 0

    def step(launches: Launches, inputs: Sequence[Tensor], shape: Shape) -> Tensor:
        image, epilogue = layer.operands(launches, inputs, shape)
        blocks = {
            tile: ceil_div(image.geometry.pixels, tile) * (columns // tile)
            for tile in (SMALL_TILE, _LARGE_TILE)
        }
        # A large tile reads half as much for each product, which pays unless it leaves part of the card idle.
        tile = _LARGE_TILE if large_fits and blocks[_LARGE_TILE] >= device.multiprocessors else SMALL_TILE
        arguments = GemmArguments(
            image, layer.weights, epilogue, steps, columns, group_columns, group_outputs, layer.group_inputs
        )
        launches.append(Launch(entries[layer.dtype, tile, layer.tap_bytes], blocks[tile], arguments))
        return epilogue.out

    return step


def depthwise(device: Device, op: Conv) -> Step:
    layer = _Layer(device, op, pack_depthwise(op))
    entry = DEPTHWISE[op.dtype, layer.tap_bytes]
    steps, channels, _ = layer.weights.shape

    def step(launches: Launches, inputs: Sequence[Tensor], shape: Shape) -> Tensor:
        image, epilogue = layer.operands(launches, inputs, shape)
        threads = ceil_div(image.geometry.pixels, _DEPTHWISE_THREAD_PIXELS) * (channels // layer.tap_bytes)
        arguments = DepthwiseArguments(image, layer.weights, epilogue, steps)
        launches.append(Launch(entry, ceil_div(threads, entry.threads), arguments))
        return epilogue.out

    return step
