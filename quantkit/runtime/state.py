"""What a stream carries between runs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from quantkit.errors import OptionError
from quantkit.graph.decoder import PAST, PRESENT, TOKENS, Decoder, initial_state
from quantkit.graph.tensors import TensorInfo, TensorType
from quantkit.runtime.feeding import Tensors


class Interface(NamedTuple):
    """`carry` maps outputs to the inputs that they feed. There is a `decoder` if that has its whole cache."""

    inputs: Sequence[TensorInfo]
    outputs: Sequence[TensorInfo]
    carry: Mapping[str, str]
    decoder: Decoder | None


class State(ABC):
    """`inputs` and `outputs` are those that are not carried."""

    def __init__(self, interface: Interface) -> None:
        inputs, outputs, carry, self.decoder = interface
        self._kinds = {x.name: TensorType(x.dtype, x.shape) for x in inputs}
        _check(carry, self._kinds, {x.name: x for x in outputs})
        self.carry = dict(carry)
        self.inputs = [name for name in self._kinds if name not in carry.values()]
        self.outputs = [x.name for x in outputs if x.name not in carry]
        self._values: Tensors = {}

    @abstractmethod
    def run(self, given: Tensors) -> Tensors: ...

    def _initial(self, given: Tensors) -> Tensors:
        """The carried inputs start with the batch of the first other input, if that is free."""
        first = next((name for name in self.inputs if self._kinds[name].shape), None)
        is_free = first is not None and not isinstance((self._kinds[first].shape or ())[0], int)
        batch = (*np.shape(given[first]), 1)[0] if first and is_free else None
        states = {name: initial_state(self._kinds[name], batch) for name in self.carry.values()}
        return states | self.decoder.empty_cache(len(given[TOKENS])) if self.decoder else states


class CarriedOutputs(State):
    """Feeds any outputs back as they are."""

    def __init__(self, run: Callable[[Tensors], Tensors], interface: Interface) -> None:
        super().__init__(interface)
        self._run = run

    def run(self, given: Tensors) -> Tensors:
        outputs = self._run(given | (self._values or self._initial(given)))
        self._values = {fed: outputs.pop(name) for name, fed in self.carry.items()}
        return outputs


def _check(
    carry: Mapping[str, Any], inputs: Mapping[str, TensorType], outputs: Mapping[str, TensorInfo]
) -> None:
    if not carry:
        raise OptionError(
            f"There is nothing to carry: by default, outputs {PRESENT}* feed inputs {PAST}*. Give carry a "
            f"dict from outputs ({', '.join(outputs)}) to the inputs that they feed ({', '.join(inputs)})."
        )
    for output, fed in carry.items():
        if output not in outputs or not isinstance(fed, str) or fed not in inputs:
            raise OptionError(
                f"carry maps {output!r} to {fed!r}, but it goes from an output ({', '.join(outputs)}) "
                f"to an input ({', '.join(inputs)})."
            )
        if list(carry.values()).count(fed) > 1:
            raise OptionError(f"carry feeds input {fed!r} from several outputs; keep one.")
        if inputs[fed].shape is None or outputs[output].dtype not in (None, inputs[fed].dtype):
            raise OptionError(
                f"Output {output!r} ({outputs[output].dtype}) cannot feed input {fed!r} ({inputs[fed]}), "
                "which needs the same type and a known rank."
            )
