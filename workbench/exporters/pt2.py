"""The .pt2 exporter: the fused graph on the workbench kernels, compiled by AOTInductor."""

import math
import operator
import sys
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any
from zipfile import ZIP_DEFLATED, ZipFile

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule
from torch.fx.node import map_aggregate

from workbench.core.errors import EngineError
from workbench.core.torch_internals import compile_aoti_package, load_aoti_package
from workbench.engines.cpu import library
from workbench.engines.packing import read_header, write_header
from workbench.engines.registry import get_best_engine
from workbench.exporters.capture import Capture, get_layer_name
from workbench.exporters.error_attribution import attribute_errors_to_layer, make_layer_error
from workbench.exporters.module_inserter import ModuleInserter
from workbench.exporters.result import Runner, WrittenModel
from workbench.graph.fusion import trace_and_fuse
from workbench.graph.nodes import cpu_ops, get_fake_value, iter_compute_ops

# By default the generated code uses every instruction set of the exporting CPU. A simdlen of 1 bit
# matches no vector ISA. `vec_isa_ok` is unsuitable: the process caches it, also for torch.compile.
PORTABLE_CPU_OPTIONS = {"cpp.march": "", "cpp.simdlen": 1}
SMALL_BINARY_OPTIONS = {
    "aot_inductor.enable_line_tables": False,
    "aot_inductor.compile_wrapper_opt_level": "Os",
}
AUTO_ENGINE_ID = -1  # a buffer with an unknown engine_id runs on the best available engine
CPP_OP_NAMESPACES = "aten", "prims", "higher_order", "workbench"
FUSION_DIFFERENCE = "It runs the graph of wb.fuse, whose float ops may differ in their last bits."


def _make_portable(module: GraphModule) -> None:
    inserter = ModuleInserter(module)
    for node in module.graph.find_nodes(op="get_attr"):
        if str(node.target).endswith(".packed"):
            packed = inserter.get_constant(node)
            write_header(packed, read_header(packed)._replace(engine_id=AUTO_ENGINE_ID))
    inserter.finalize_graph()
    for node in module.graph.nodes:
        if getattr(node.target, "namespace", "aten") not in CPP_OP_NAMESPACES:
            raise make_layer_error(
                get_layer_name(node), ".pt2", f"a C++ program would not have {node.target}"
            )


def _fuse_graph(module: GraphModule) -> GraphModule:
    fake_inputs = [get_fake_value(node) for node in module.graph.find_nodes(op="placeholder")]
    with fake_inputs[0].fake_mode:
        fused_module = trace_and_fuse(module.forward, fake_inputs, may_guard=False, may_rerun=False)
    for node in fused_module.graph.nodes:
        if getattr(node.target, "namespace", "") == "workbench":
            node.args = map_aggregate(node.args, _clamp_infinity)
    fused_module.recompile()
    return fused_module


def _insert_shape_checks(module: GraphModule, capture: Capture) -> None:
    """Check input shapes: AOTInductor's code does not, and would read out of bounds."""
    graph = module.graph
    placeholders = graph.find_nodes(op="placeholder")
    for node, limits in zip(placeholders, capture.size_limits, strict=True):
        bounds = [
            bound
            for min_size, max_size in limits
            for bound in (min_size, -1 if max_size is None else max_size)
        ]
        if bounds and node.users:
            with graph.inserting_after(placeholders[-1]):
                checked_input = graph.call_function(cpu_ops.require_shape.default, (node, bounds))
            node.replace_all_uses_with(checked_input, partial(operator.is_not, checked_input))
    module.recompile()


def _clamp_infinity(argument: Any) -> Any:
    """Make an unbounded clamp limit finite: the package stores operator arguments as JSON."""
    is_infinite = isinstance(argument, float) and math.isinf(argument)
    return math.copysign(sys.float_info.max, argument) if is_infinite else argument


def _count_ops(module: GraphModule) -> tuple[Counter[str], Counter[str]]:
    int8_ops, other_ops = Counter[str](), Counter[str]()
    for namespace, name in iter_compute_ops(module.graph):
        (int8_ops if namespace == "workbench" and name != "attention" else other_ops)[name] += 1
    return int8_ops, other_ops


def _compile_package(program: ExportedProgram, path: Path) -> None:
    """Compile `program`, and rewrite its zip archive compressed and without the C++ sources."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        uncompressed_path = str(Path(temporary_directory, "model.pt2"))
        compile_aoti_package(
            program, uncompressed_path, PORTABLE_CPU_OPTIONS | SMALL_BINARY_OPTIONS
        )
        with ZipFile(uncompressed_path) as source, ZipFile(path, "w", ZIP_DEFLATED) as target:
            for name in source.namelist():
                if not name.endswith(".cpp"):
                    target.write(source.extract(name, temporary_directory), name)


def load_runner(path: Path) -> Runner:
    compiled_model = load_aoti_package(str(path))
    return lambda inputs: compiled_model(*inputs)


def write_model(capture: Capture, path: Path) -> WrittenModel:
    if library.OPS is None or library.LIBRARY_PATH is None:
        raise EngineError(f"A .pt2 needs the C++ kernels, but {library.LOAD_FAILURE_REASON}.")
    with attribute_errors_to_layer(".pt2"):
        module = capture.trace_graph(get_best_engine().name, allow_dynamic_shapes=True)
    with attribute_errors_to_layer(".pt2", module.graph):
        _make_portable(module)
        fused_module = _fuse_graph(module)
        op_counts = _count_ops(fused_module)
        _insert_shape_checks(fused_module, capture)
        program = capture.export_program(fused_module)
        capture.record_shapes(program)
        _compile_package(program, path)
        runner = load_runner(path)
    runtime = f"libtorch {torch.__version__}"
    return WrittenModel(runtime, runner, *op_counts, [FUSION_DIFFERENCE], (library.LIBRARY_PATH,))
