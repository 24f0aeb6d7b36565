"""Ops that summarise a window."""

from __future__ import annotations

from dataclasses import dataclass

from quantkit.backends.operators.base import (
    Facts,
    Preserving,
    Rescaling,
    Shape,
)
from quantkit.backends.window import Window
from quantkit.errors import DataError


def _pooled_shape(window: Window, x: Shape) -> Shape:
    axes = window.place(x)
    if not all(axis.always_sees_input for axis in axes):
        raise DataError(f"on shape {x}, a pooling window covers only padding; use less padding")
    return (*x[:2], *(axis.out for axis in axes))


def _window_facts(window: Window) -> Facts:
    return {"spatial_dims": window.rank, "dilated": window.dilated, "whole": window.whole}


@dataclass(frozen=True, eq=False, kw_only=True)
class MaxPool(Preserving):
    name = "max_pool"
    window: Window

    def output_shape(self, *shapes: Shape) -> Shape:
        return _pooled_shape(self.window, shapes[0])

    def facts(self) -> Facts:
        return _window_facts(self.window)


@dataclass(frozen=True, eq=False, kw_only=True)
class AvgPool(Rescaling):
    """With `count_pads`, stated padding counts as real zeros. The overhang of `ceil_mode` never counts."""

    name = "avg_pool"
    window: Window
    count_pads: bool = False

    def output_shape(self, *shapes: Shape) -> Shape:
        return _pooled_shape(self.window, shapes[0])

    def facts(self) -> Facts:
        return super().facts() | _window_facts(self.window)
