"""Other int8 runtimes, each configured as its documentation advises. Any may be uninstalled."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from workbench.engines.registry import engines
from workbench.engines.torch_ao.models import build_dynamic_peer, build_static_peer

Runner = Callable[[Tensor], Tensor]
NO_TELEMETRY = {"CI": "true", "NNCF_CI": "1", "ORT_DISABLE_TELEMETRY": "1"}


def _is_convolutional(model: nn.Module) -> bool:
    return sum(isinstance(module, nn.Conv2d) for module in model.modules()) > 1


def _build_torch_ao_runner(model: nn.Module, calibration: list[Tensor]) -> Runner:
    return (
        build_static_peer(model, calibration)
        if _is_convolutional(model)
        else build_dynamic_peer(model)
    )


def _build_onnx_runtime_runner(model: nn.Module, calibration: list[Tensor]) -> Runner:
    os.environ.update(NO_TELEMETRY)
    import onnxruntime
    from onnxruntime import quantization
    from onnxruntime.transformers import optimizer

    available_engines = {engine.name for engine in engines() if engine.available}
    can_saturate = "avx2" in available_engines and not any(
        "vnni" in name for name in available_engines
    )
    settings: dict[str, Any] = {"per_channel": True, "reduce_range": can_saturate}
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.onnx")
        torch.onnx.export(model, (calibration[0],), path, input_names=["input"], dynamo=False)
        if _is_convolutional(model):
            reader: Any = type("Reader", (), {})()
            feeds = iter([{"input": batch.numpy()} for batch in calibration])
            reader.get_next = lambda: next(feeds, None)
            unsigned = quantization.QuantType.QUInt8
            quantization.quantize_static(path, path, reader, activation_type=unsigned, **settings)
        else:
            optimizer.optimize_model(str(path), opt_level=0).save_model_to_file(str(path))
            quantization.quantize_dynamic(
                path, path, extra_options={"DefaultTensorType": 1}, **settings
            )
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        session = onnxruntime.InferenceSession(path, options)
    return lambda x: torch.from_numpy(session.run(None, {"input": x.numpy()})[0])


def _build_openvino_runner(model: nn.Module, calibration: list[Tensor]) -> Runner:
    os.environ.update(NO_TELEMETRY)
    import nncf
    import openvino

    example = calibration[0]
    program = torch.export.export(model, (example,))
    converted = openvino.convert_model(program, input=list(example.shape))
    dataset = nncf.Dataset(calibration, Tensor.numpy)
    model_type = None if _is_convolutional(model) else nncf.ModelType.TRANSFORMER
    options = {"INFERENCE_NUM_THREADS": torch.get_num_threads()}
    compiled = openvino.compile_model(
        nncf.quantize(converted, dataset, model_type=model_type), "CPU", options
    )
    return lambda x: torch.from_numpy(compiled(x.numpy())[0])


PEERS = {
    "torch.ao": _build_torch_ao_runner,
    "onnxruntime": _build_onnx_runtime_runner,
    "openvino": _build_openvino_runner,
}
