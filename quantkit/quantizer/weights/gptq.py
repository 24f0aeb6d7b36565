"""GPTQ weight rounding, with bias correction.

A filter's weights are rounded one after another, and those still to come make up for the error so far, as
well as the inputs' correlation lets them. This is GPTQ (Frantar et al. 2022) in the form of LDLQ (Chee et
al. 2023), which needs no inverse. What remains of the error's mean goes into the bias.
"""

from __future__ import annotations

import numpy as np

from quantkit.patterns.linear import Floats, per_row
from quantkit.quantizer.spec import QuantSpec
from quantkit.quantizer.weights.hessian import PatchMoments
from quantkit.quantizer.weights.nearest import IntegerWeights

_DAMPING = 0.01
_SHRINK = 0.25
_PANEL = 64


def round_with_gptq(
    weights: Floats, bias: Floats, spec: QuantSpec, scale: Floats, inputs: PatchMoments, has_bias: bool
) -> IntegerWeights:
    mean, quantized_mean = inputs.means()
    groups, features = mean.shape
    # In float32, the number of threads would change a rounding here and there, and with it all that follow.
    exact = (weights / per_row(scale, weights)).reshape(groups, -1, features).astype(np.float64)
    rounded = np.empty_like(exact)
    for block, hessian in zip(inputs.blocks, inputs.hessians(), strict=True):
        if not has_bias:  # Then the weights must make up for the error's mean as well.
            middle = quantized_mean[:, block] / inputs.step
            hessian = hessian + inputs.count * middle[:, :, None] * middle[:, None, :]
        # With few patches for each feature, most of the correlation seen is chance.
        damping = _DAMPING + _SHRINK * hessian.shape[-1] / max(inputs.count, 1)
        order = np.argsort(-np.einsum("gii->i", hessian), kind="stable")
        feedback = _feedback(hessian.take(order, axis=1).take(order, axis=2), damping)
        columns = block.start + order
        ordered = np.ascontiguousarray(exact[..., columns].mT)
        rounded[..., columns] = round_in_turn(ordered, feedback, -spec.limit, spec.limit).mT
    drift = np.einsum("gof,gf->go", rounded, quantized_mean) - np.einsum("gof,gf->go", exact, mean)
    corrected = bias - drift.ravel() * scale if has_bias else bias
    return IntegerWeights(rounded.reshape(weights.shape).astype(spec.storage), scale, corrected)


def _feedback(hessian: Floats, damping: float) -> Floats:
    variances = np.einsum("gii->gi", hessian)
    variances += damping * variances.mean(axis=1, keepdims=True) + 1e-3
    return factorize(hessian)[0]


def factorize(hessian: Floats) -> tuple[Floats, Floats]:
    """The feedback, whose row k says how much of each earlier error feature k takes on, and the pivots."""
    factor = np.linalg.cholesky(hessian[:, ::-1, ::-1])
    roots = np.einsum("gii->gi", factor).copy()
    factor /= roots[:, None, :]
    return np.ascontiguousarray(factor[:, ::-1, ::-1].mT), roots[:, ::-1] ** 2


def round_in_turn(exact: Floats, feedback: Floats, low: int, high: int) -> Floats:
    """`exact` is (groups, features, filters), in steps of the scale."""
    errors = np.zeros_like(exact)
    for start in range(0, exact.shape[1], _PANEL):
        panel = slice(start, start + _PANEL)
        wanted = exact[:, panel] + feedback[:, panel, :start] @ errors[:, :start]
        for k in range(start, start + wanted.shape[1]):
            value = wanted[:, k - start] + (feedback[:, k, None, start:k] @ errors[:, start:k])[:, 0]
            errors[:, k] = exact[:, k] - np.rint(value).clip(low, high)
    return np.rint(exact - errors)
