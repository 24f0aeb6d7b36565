"""The verdict on a comparison, and what to try next."""

from __future__ import annotations

import math
import shlex
from collections.abc import Iterator

from quantkit.data.listing import counted, some
from quantkit.report.comparison import Comparison
from quantkit.report.metrics import DEFAULT_MAX_ERROR, GOOD_KL, LARGE_ERROR, POOR_KL
from quantkit.report.remedies import Remedy

_GOOD_AGREEMENT, _POOR_AGREEMENT = 0.97, 0.9
_GOOD_RECALL = 0.9
_MUCH_CLIPPED = 0.005
_ENOUGH_SAMPLES = 200
_CLEAR_GAIN = 0.8
_ENOUGH_TOKENS, _BAFFLED_PERPLEXITY = 2000, 1000


def is_close(result: Comparison) -> bool:
    if result.tokens and result.kl is not None:
        return result.kl <= GOOD_KL
    return (
        all(error <= DEFAULT_MAX_ERROR for error in result.output_errors.values())
        and (result.agreement is None or result.agreement >= _GOOD_AGREEMENT)
        and (result.recall_at_10 is None or result.recall_at_10 >= _GOOD_RECALL)
    )


def verdict(result: Comparison) -> str:
    """One word, and the figures that it rests on."""
    if _has_no_int8_step(result):
        return "Not quantized: the second model has no step in int8."
    if odd := _not_finite(result):
        return f"Unknown: a value of {some(odd)} is not finite in one of the models."
    if not result.output_errors:
        return "Unknown: no output can be compared value by value."
    if result.tokens and result.kl is not None:
        return _on_next_tokens(result, result.kl)
    error = max(result.output_errors.values())
    facts = [f"its output differs from the float model's by {error:.1%}"]
    if result.agreement is not None:
        facts.append(f"it gives the same answer for {result.agreement:.1%} of the samples")
    if result.recall_at_10 is not None:
        facts.append(f"it finds {result.recall_at_10:.1%} of the same nearest neighbours")
    if error > LARGE_ERROR or (result.agreement is not None and result.agreement < _POOR_AGREEMENT):
        opening = f"Poor: the {result._kind} model has lost much"
    elif not is_close(result):
        opening = f"Doubtful: check the {result._kind} model on your own task"
    elif result.unmeasured:
        opening = "Good, as far as it can be measured"
    else:
        opening = f"Good: the {result._kind} model follows the float one closely"
    return f"{opening}. On this data {', and '.join(facts)}."


def _on_next_tokens(result: Comparison, kl: float) -> str:
    if is_close(result):
        opening = "Good: the quantized model follows the float one closely"
    elif kl <= POOR_KL:
        opening = "Doubtful: check the quantized model on your own task"
    else:
        opening = "Poor: the quantized model has lost much"
    return (
        f"{opening}. On this text its KL divergence is {kl:.3g}, and it picks the same next token at "
        f"{result.agreement:.1%} of the positions."
    )


def advice(result: Comparison, classes: int, remedy: Remedy | None, slowness: str | None) -> tuple[str, ...]:
    lines = list(_on_accuracy(result, classes, remedy))
    if fallbacks := [step for step in result.steps if step.fallback]:
        lines.append(f"Fallbacks: {len(fallbacks)}. The first is there because {fallbacks[0].reason}.")
    if slowness:
        lines.append(f"{result._kind} is slower than float here: {slowness}")
    if result.tokens:
        lines += _on_text(result, result.tokens)
    elif result.agreement is not None and result.samples < _ENOUGH_SAMPLES:
        lines.append(
            f"With {counted(result.samples, 'sample')}, each is {100 / result.samples:.1f} points of "
            "agreement. Compare on several hundred that were not used for calibration."
        )
    return tuple(lines)


def _on_text(result: Comparison, tokens: int) -> Iterator[str]:
    if (result.float_perplexity or 0) > _BAFFLED_PERPLEXITY:
        yield "The float model itself hardly predicts this text. Check that the tokenizer is the model's own."
    if not (is_close(result) or result.layers):
        yield (
            "The error depends on the weights' type, on the size of their blocks, and on the calibration "
            "text. Change one of --weights, --block-size and --data, and compare again."
        )
    if tokens < _ENOUGH_TOKENS:
        yield f"With {counted(tokens, 'token')}, the figures are rough. Compare on several thousand."


def _has_no_int8_step(result: Comparison) -> bool:
    in_float = all(step.backend == "float" and not step.fallback for step in result.steps)
    return in_float and not any(result.output_errors.values())


def _not_finite(result: Comparison) -> list[str]:
    return [name for name in result.output_errors if math.isnan(result.sqnr.get(name, 0))]


def _on_accuracy(result: Comparison, classes: int, remedy: Remedy | None) -> Iterator[str]:
    if _has_no_int8_step(result):
        yield "The second model has no step in int8. If quantkit made it, the reasons are in `explain`."
        return
    if result.float_top1 is not None and result.float_top1 < min(2 / classes + 0.05, 0.6):
        yield (
            f"The float model itself gets only {result.float_top1:.1%} right. Check the preprocessing, "
            "and that the labels count from 0 in the order of the model's classes."
        )
    for name, reason in result.unmeasured.items():
        yield f"The error of {name!r} is not measured: {reason}. Judge it by a metric of your own."
    if odd := _not_finite(result):
        yield f"A value of {some(odd)} is not finite in one of the models; use a metric."
    if is_close(result):
        if result.output_errors and not (odd or result.unmeasured):
            yield f"The {result._kind} model follows the float one closely on this data."
        return
    if clipping := [layer.node for layer in result.layers if (layer.clipped or 0) > _MUCH_CLIPPED]:
        yield (
            f"Over {_MUCH_CLIPPED:.1%} of the values fall outside the range at {some(clipping)}, so the "
            "calibration data was unlike this data, or was prepared in another way."
        )
    if remedy:
        yield _on_remedy(remedy)


def _on_remedy(remedy: Remedy) -> str:
    """Only one that helped is advised."""
    listed = ", ".join(f"the {x.kind} {x.name!r} ({x.harm:.0%})" for x in remedy.suspects)
    change = f"from {remedy.before:.1%} to {remedy.after:.1%}"
    nodes = dict.fromkeys(node for suspect in remedy.suspects for node in suspect.nodes)
    if remedy.after > _CLEAR_GAIN * remedy.before or not nodes:
        return (
            f"No few layers are to blame. The largest shares of the error come from {listed}, but a trial "
            f"with those in float only took it {change}. To have as many promoted as it takes, quantize "
            "with a lower --max-error, or with a budget."
        )
    flags = " ".join(f"--exclude {shlex.quote(node)}" for node in nodes)
    return f"Most of the error comes from {listed}. A trial with that in float took it {change}: {flags}"
