"""From a torch.nn.Module to a `Graph`. Only a caller who has a module imports this file, and so torch."""

from __future__ import annotations

import ast
import copy
import io
import logging
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, redirect_stderr
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from quantkit.errors import ModelError
from quantkit.frontends.torch_inputs import Example, read_example
from quantkit.graph.loading import load
from quantkit.graph.model import Graph

Tensors = tuple[torch.Tensor, ...]

_PICTURE_RANK = 4


def export_module(module: torch.nn.Module, calibration: Any) -> tuple[Graph, Any]:
    """The module's graph, and the calibration data with the batch that the export looked at."""
    module = unwrapped(module)
    example = read_example(module.forward, calibration)
    inputs = ", ".join(f"{name} {x.dtype}{list(x.shape)}" for name, x in example.feed.items())
    graph = graph_of(
        lambda path: _export(_Flat(inference_copy(module), example), example, path),
        f"{type(module).__name__} cannot be exported to ONNX with the inputs {inputs}",
    )
    _name_free_axes(graph, example)
    return graph, example.calibration


def graph_of(export: Callable[[Path], None], failure: str) -> Graph:
    """What `export` writes to the path that it is given. `failure` opens the message if it raises."""
    if not find_spec("onnxscript"):
        raise ModelError('PyTorch needs onnxscript to export a module; run pip install ".[torch]".')
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        try:
            with _quietly():
                export(path)
        except Exception as error:
            raise ModelError(f"{failure}. {_root_cause(error)}") from error
        graph = load(path)
    del graph.shell.graph.metadata_props[:]
    for value in (*graph.shell.graph.input, *graph.shell.graph.output):
        del value.metadata_props[:]
    return graph


def unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    """Wrappers hide the parameters of `forward`."""
    if isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    return getattr(module, "_orig_mod", module)  # Of torch.compile.


class _Flat(torch.nn.Module):
    """Takes tensors in order, and returns the tensors in the module's result."""

    def __init__(self, module: torch.nn.Module, example: Example) -> None:
        super().__init__()
        self.module, self.keywords = module, list(example.feed) if example.by_keyword else None
        self.training = False

    def named_results(self, inputs: Tensors) -> dict[str, torch.Tensor]:
        if self.keywords:
            return dict(_tensors(self.module(**dict(zip(self.keywords, inputs, strict=True)))))
        return dict(_tensors(self.module(*inputs)))

    def forward(self, *inputs: torch.Tensor) -> Tensors:
        return tuple(self.named_results(inputs).values())


def _tensors(result: Any, name: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(result, torch.Tensor):
        yield name or "output", result
    elif isinstance(result, Mapping) or hasattr(result, "_asdict"):
        for key, part in (result if isinstance(result, Mapping) else result._asdict()).items():
            yield from _tensors(part, f"{name}.{key}" if name else str(key))
    elif isinstance(result, tuple | list):
        for index, part in enumerate(result):
            yield from _tensors(part, f"{name or 'output'}_{index}")


def inference_copy(module: torch.nn.Module) -> torch.nn.Module:
    """A copy, because running a module may change it. What is no part of its state is shared."""
    shared: dict[int, Any] = {}
    for value in (value for part in module.modules() for value in vars(part).values()):
        if isinstance(value, torch.Tensor):
            shared[id(value)] = (
                value.detach().clone()
            )  # A computed one, as under weight_norm, has no deep copy.
        elif not (
            callable(value) or isinstance(value, dict | list | set | tuple) or hasattr(value, "__dict__")
        ):
            shared[id(value)] = value
    return copy.deepcopy(module, shared).cpu().float().eval()


def _export(flat: _Flat, example: Example, path: Path) -> None:
    # The exporter takes an axis of size 1 for a fixed one, and more than two rows only cost time.
    inputs, first_free = _rows(example, 2), 0
    with torch.no_grad():
        try:
            results = flat.named_results(inputs)
        except Exception:  # It may be written for one size of batch.
            inputs, first_free = _rows(example, None), 1
            results = flat.named_results(inputs)
    outputs = [f"{name}_out" if name in example.feed else name for name in results]
    if not outputs:
        raise ValueError("`forward` returns no tensor.")
    # A picture keeps its size. Of other axes, the exporter fixes those that the module demands.
    free = [range(first_free, x.ndim if x.ndim < _PICTURE_RANK else 1) for x in inputs]
    export_to_file(flat, inputs, free, path, input_names=list(example.feed), output_names=outputs)


def export_to_file(
    wrapper: torch.nn.Module, inputs: Tensors, free: Iterable[Iterable[int]], path: Path, **options: Any
) -> None:
    """`wrapper` holds the user's model as `module`, and `free` has the free axes of each input."""
    shapes = tuple(dict.fromkeys(axes, torch.export.Dim.AUTO) for axes in free)
    # The other attention kernels return strides that the exporter's own decomposition does not.
    with sdpa_kernel(SDPBackend.MATH):
        program = torch.onnx.export(
            wrapper, inputs, dynamo=True, dynamic_shapes=(shapes,), verbose=False, **options
        )
    assert program is not None
    for node in program.model.graph:
        # The scopes are the wrapper, the path down to the submodule, and the operation.
        scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))
        if len(scopes) > 3:
            node.name = f"{scopes[-2].removeprefix('module.')}/{node.op_type}"
    _number_repeats(program.model.graph)
    program.save(path, external_data=True)


def _number_repeats(nodes: Any) -> None:
    counts: dict[str, int] = {}
    for node in nodes:
        count = counts[node.name] = counts.get(node.name, -1) + 1
        node.name = f"{node.name}_{count}" if count else node.name


def _rows(example: Example, count: int | None) -> Tensors:
    """The example with so many rows, repeated if need be; None leaves it whole."""
    arrays = list(example.feed.values())
    rows = next((x.shape[:1] for x in arrays if x.ndim), None)
    cut = (x.take(range(count), 0, mode="wrap") if count and x.shape[:1] == rows else x for x in arrays)
    tensors = [torch.tensor(x) for x in cut]
    return tuple(x.float() if x.is_floating_point() else x for x in tensors)


def _name_free_axes(graph: Graph, example: Example) -> None:
    """The exporter's names, such as s72, mean nothing to a user."""
    names: dict[str, str] = {}
    by_size: dict[tuple[bool, int], str] = {}
    for value in graph.shell.graph.input:
        for axis, dim in enumerate(value.type.tensor_type.shape.dim):
            if dim.dim_param and dim.dim_param not in names:
                key = (False, example.feed[value.name].shape[0]) if not axis else (True, len(names))
                kind, earlier = "sequence" if axis else "batch", sum(k[0] == key[0] for k in by_size)
                names[dim.dim_param] = by_size.setdefault(key, f"{kind}_{earlier}" if earlier else kind)
    for value in (*graph.shell.graph.input, *graph.shell.graph.output):
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param in names:
                dim.dim_param = names[dim.dim_param]
            elif dim.dim_param:
                dim.ClearField("dim_param")


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns of its own internals, and prints whole graphs when it fails."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)


def _root_cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    first_paragraph = str(error).strip().partition("\n\n")[0]
    return f"{type(error).__name__}: {first_paragraph}"
