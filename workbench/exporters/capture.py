"""Trace a quantized model to a graph of flat tensors, with one operator per int8 layer."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from enum import Enum
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import guard_int

from workbench.core.batches import Batch, get_forward_parameters, run_model, unpack_arguments
from workbench.core.error_formatting import summarize_error
from workbench.core.errors import DataError, ModelError
from workbench.core.metrics import compute_sqnr_db
from workbench.core.model_state import ModelState
from workbench.core.modules import copy_model
from workbench.core.torch_internals import get_tensor_version, pytree, use_size_oblivious_tracing
from workbench.engines.registry import choose_engine
from workbench.exporters.result import Shape
from workbench.exporters.sizes import (
    get_fake_inputs,
    get_size_limits,
    is_fixed,
    iter_excluded_sizes,
)
from workbench.layers.base import Int8Layer

MODEL_ATTRIBUTE = "model"
MAX_STATE_CHECK_CALL_COUNT = 8  # reached only by a model that mutates its state
MIN_STATELESS_SQNR_DB = 100


def _get_named_tensors(tree: Any) -> dict[str, Tensor]:
    return {
        "_".join(str(getattr(key, "key", getattr(key, "idx", key))) for key in path).strip("."): x
        for path, x in pytree.tree_leaves_with_path(tree)
        if isinstance(x, Tensor)
    }


def _to_contiguous_cpu_tensor(x: Tensor) -> Tensor:
    x = x.detach().to("cpu", torch.float32 if x.is_floating_point() else x.dtype)
    return x.clone(memory_format=torch.contiguous_format)


class FlatModule(nn.Module):
    """Wraps a model to take and return flat tensors. Non-tensor arguments are constants."""

    def __init__(self, model: nn.Module, batch: Batch) -> None:
        super().__init__()
        self.add_module(MODEL_ATTRIBUTE, model)
        self._arguments = args, kwargs = unpack_arguments(model, batch)
        parameters = get_forward_parameters(model).values()
        names = [
            parameter.name
            for parameter in parameters
            if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
        ]
        names += [f"input_{index}" for index in range(len(names), len(args))]
        self.named_inputs = _get_named_tensors(dict(zip(names, args, strict=False)) | kwargs)

    def call_model(self, tensors: Sequence[Tensor]) -> Any:
        replacements = iter(tensors)
        args, kwargs = pytree.tree_map_only(Tensor, lambda _: next(replacements), self._arguments)
        return self.get_submodule(MODEL_ATTRIBUTE)(*args, **kwargs)

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(x.contiguous() for x in _get_named_tensors(self.call_model(tensors)).values())


def _require_stateless(model: nn.Module, batch: Batch, first_output: Any) -> None:
    """Raise ModelError if mutated state changes the output of later calls.

    A cache that the first call fills is allowed, and so is state that is written but never read.
    """
    expected = [x.clone() for x in _get_named_tensors(first_output).values()]
    state = ModelState(model)
    versions = [get_tensor_version(tensor) for tensor in state.tensors]
    for _ in range(MAX_STATE_CHECK_CALL_COUNT):
        actual = _get_named_tensors(_run_seeded(model, batch)).values()
        current_versions = [get_tensor_version(tensor) for tensor in state.tensors]
        if state.is_current() and current_versions == versions:
            return
        if min(map(compute_sqnr_db, expected, actual), default=math.inf) < MIN_STATELESS_SQNR_DB:
            raise ModelError(
                "The model keeps state between calls, which an exported file would freeze. Make "
                "that state an argument and an output of forward."
            )


def _run_seeded(model: nn.Module, batch: Batch) -> Any:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return run_model(model, batch)


class ShapePolicy(Enum):
    """Which input sizes stay dynamic. The driver tries the members in order."""

    DYNAMIC = "the tracer may assume whatever holds for the example"
    SIZE_OBLIVIOUS = "it keeps slices general, which gives a larger graph"
    FIXED_LENGTHS = "only the batch size may vary"
    FIXED = "no size may vary"


class Capture:
    """A private float32 CPU copy of a model, with its example inputs and their shapes."""

    def __init__(self, model: nn.Module, batch: Batch, policy: ShapePolicy) -> None:
        self.policy = policy
        self.model = copy_model(model).cpu().float().eval().requires_grad_(False)
        batch = dict(batch) if isinstance(batch, Mapping) else batch
        self._batch = batch = pytree.tree_map_only(Tensor, _to_contiguous_cpu_tensor, batch)
        output = _run_seeded(self.model, batch)
        _require_stateless(self.model, batch, output)
        self._flat_module = FlatModule(self.model, batch)
        self.inputs, outputs = self._flat_module.named_inputs, _get_named_tensors(output)
        if not self.inputs or not all(x.numel() for x in self.inputs.values()):
            raise DataError("The example batch is empty. Pass one batch of real inputs.")
        if not outputs:
            raise ModelError("The model returns no tensor. Wrap it in a module that returns some.")
        self.output_names = tuple(
            name if name[:1].isalpha() and name not in self.inputs else f"output_{name}".strip("_")
            for name in outputs
        )
        self.example_inputs = tuple(self.inputs.values())
        self.shapes: dict[str, Shape] = {name: tuple(x.shape) for name, x in self.inputs.items()}
        self.fixed_size_reason = ""
        self.size_limits: list[list[tuple[int, int | None]]] = []  # by input and axis
        self._excluded_sizes: set[tuple[int, int, int]] = set()
        self._trace_inputs = self.example_inputs
        self._dynamic_dims = [dict[int, Any]() for _ in self.example_inputs]

    def compute_expected_outputs(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return self._flat_module(*map(_to_contiguous_cpu_tensor, inputs))

    def trace_graph(self, engine: str, allow_dynamic_shapes: bool) -> GraphModule:
        """Trace a copy of the model whose int8 layers run on `engine`.

        With `allow_dynamic_shapes`, the batch size and lengths are dynamic where the model allows.
        """
        flat_module = FlatModule(copy_model(self.model), self._batch)
        for layer in flat_module.modules():
            if isinstance(layer, Int8Layer):
                layer.engine = choose_engine(engine)
                _cache_float_bias(layer)
        is_dynamic = allow_dynamic_shapes and self.policy != ShapePolicy.FIXED
        program = (
            self._export_dynamic(flat_module) if is_dynamic else None
        ) or self.export_program(flat_module)
        self.size_limits = [
            [_get_accepted_range(program, size) for size in x.shape]
            for x in get_fake_inputs(program)
        ]
        _escape_names(program)
        return program.module(check_guards=False)

    def export_program(self, module: nn.Module) -> ExportedProgram:
        """Export `module`, which takes the flat inputs, with the traced dynamic dimensions."""
        shapes: Any = torch.export.ShapesCollection()
        for x, dims in zip(self._trace_inputs, self._dynamic_dims, strict=True):
            shapes[x] = dims
        program = torch.export.export(
            module, self._trace_inputs, dynamic_shapes=shapes, strict=False
        )
        self._excluded_sizes.update(iter_excluded_sizes(program))
        return program

    def use_tracing_mode(self) -> AbstractContextManager[None]:
        is_size_oblivious = self.policy == ShapePolicy.SIZE_OBLIVIOUS
        return use_size_oblivious_tracing(is_size_oblivious)

    def _export_dynamic(self, flat_module: FlatModule) -> ExportedProgram | None:
        # The tracer specializes a size of 1, so double a batch of one.
        doubled = tuple(
            torch.cat([x, x]) if x.shape[:1] == (1,) else x for x in self.example_inputs
        )
        with suppress(Exception):
            self.compute_expected_outputs(doubled)
            self._trace_inputs = doubled
        has_dynamic_lengths = self.policy != ShapePolicy.FIXED_LENGTHS
        self._dynamic_dims = [
            dict.fromkeys(
                range(x.dim())[: None if x.dim() < 4 and has_dynamic_lengths else 1], Dim.AUTO
            )
            for x in doubled
        ]
        try:
            program = self.export_program(flat_module)
        except Exception as error:
            self.fixed_size_reason = summarize_error(error)
            self._trace_inputs, self._dynamic_dims = self.example_inputs, [{} for _ in doubled]
            return None
        _fix_channel_counts(program)
        for dims, x in zip(self._dynamic_dims, get_fake_inputs(program), strict=True):
            for axis in list(dims):
                if is_fixed(size := x.shape[axis]):
                    del dims[axis]
                elif size_limits := get_size_limits(program, size):
                    dims[axis] = Dim.AUTO(min=size_limits[0], max=size_limits[1])
        return program

    def record_shapes(self, program: ExportedProgram) -> None:
        """Name the dynamic sizes of the final `program`. Sizes that must be equal share a name."""
        names: dict[Any, str] = {}

        def get_size_name(size: Any, axis: int) -> int | str:
            if is_fixed(size):
                return int(size)
            prefix = "length" if axis else "batch"
            prefix_count = sum(name.startswith(prefix) for name in names.values())
            return names.setdefault(
                size.node.expr, f"{prefix}{prefix_count + 1 if prefix_count else ''}"
            )

        self.shapes = {
            name: tuple(get_size_name(size, axis) for axis, size in enumerate(x.shape))
            for name, x in zip(self.inputs, get_fake_inputs(program), strict=True)
        }

    def resize_example(self, sizes: Mapping[str, int]) -> tuple[Tensor, ...]:
        """Extend or truncate the example inputs to `sizes`, keyed by the names in `shapes`."""

        def resize_tensor(x: Tensor, shape: Shape) -> Tensor:
            for axis, name in enumerate(shape):
                if isinstance(name, str) and name in sizes:
                    # Random indices: periodic ones would hide a mean over the wrong positions.
                    generator, example_size = torch.Generator().manual_seed(0), x.shape[axis]
                    extra_indices = torch.randint(example_size, (sizes[name],), generator=generator)
                    x = x.index_select(
                        axis, torch.cat([torch.arange(example_size), extra_indices])[: sizes[name]]
                    )
            return x

        return tuple(map(resize_tensor, self.example_inputs, self.shapes.values()))

    def get_dynamic_sizes(self) -> dict[str, int]:
        """Return the example's value of each dynamic size, by name."""
        return {
            name: size
            for x, shape in zip(self.example_inputs, self.shapes.values(), strict=True)
            for name, size in zip(shape, x.shape, strict=True)
            if isinstance(name, str)
        }

    def get_excluded_sizes(self) -> list[tuple[str, int]]:
        """Return (name, size) pairs that the file accepts but the tracer's guards exclude."""
        shapes = list(self.shapes.values())
        named_sizes = ((shapes[index][axis], size) for index, axis, size in self._excluded_sizes)
        return sorted({(name, size) for name, size in named_sizes if isinstance(name, str)})


def _get_accepted_range(program: ExportedProgram, size: Any) -> tuple[int, int | None]:
    if is_fixed(size):
        return int(size), int(size)
    min_size, max_size = get_size_limits(program, size) or (0, None)
    return 0 if min_size <= 2 else min_size, max_size  # the tracer always excludes 0 and 1


def _escape_name(name: str) -> str:
    return re.sub(r"[^\w.]", lambda match: f"_U{ord(match[0])}_", name, flags=re.ASCII)


def _unescape_name(name: str) -> str:
    return re.sub(r"_U(\d+)_", lambda match: chr(int(match[1])), name)


def _escape_names(program: ExportedProgram) -> None:
    """Escape module and weight names, which torch inserts verbatim into generated Python."""
    for spec in program.graph_signature.input_specs:
        if (name := spec.target) is not None:
            spec.target = _escape_name(name)
            for tensors in program.state_dict, program.constants:
                if name in tensors:
                    tensors[spec.target] = tensors.pop(name)
    for node in program.graph.nodes:
        if stack := node.meta.get("nn_module_stack"):
            escaped = {
                key: (_escape_name(path), module_type) for key, (path, module_type) in stack.items()
            }
            node.meta["nn_module_stack"] = escaped


def _cache_float_bias(layer: Any) -> None:
    """Unpack the bias before tracing: `.bias` reads the packed header, which the tracer cannot."""
    if layer.geometry.has_bias:
        bias = layer.get_float_bias()
        layer.get_float32_bias = lambda: bias


def _fix_channel_counts(program: ExportedProgram) -> None:
    """Specialize channel counts, which workbench operators check only at run time."""
    for node in program.graph.nodes:
        if getattr(node.target, "namespace", "").startswith("workbench"):
            axis = {"linear": -1, "conv": 1}.get(node.target.overloadpacket.__name__)
            if axis is not None:
                guard_int(node.args[0].meta["val"].shape[axis])


def get_layer_name(node: Node) -> str:
    """Return the name of the innermost module that created `node`."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    model_paths = [path for path in paths if path.startswith(f"{MODEL_ATTRIBUTE}.")]
    return (
        _unescape_name(model_paths[-1].removeprefix(f"{MODEL_ATTRIBUTE}.")) if model_paths else ""
    )
