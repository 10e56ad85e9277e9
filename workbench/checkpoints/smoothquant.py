"""Reads SmoothQuant's Int8OPTForCausalLM checkpoints as a standard OPT model with int8 layers.

The file stores only products of scales, and its layers exchange quantized activations. So here
each norm's output and each layer's input is a float with scale 1, which the next layer rounds.
"""

from typing import Any

import torch
from torch import Tensor, nn

from workbench.checkpoints.checkpoint_importer import CheckpointImporter
from workbench.checkpoints.source import Checkpoint
from workbench.core.errors import FormatError
from workbench.core.qparams import QParams
from workbench.engines.interface import Engine
from workbench.engines.layer_params import QuantizedLayerParams, Scheme

ARCHITECTURE = "Int8OPTForCausalLM"
SCHEME = Scheme(input_mode="static", input_symmetric=True)
ATTENTION_INPUT_NOTE = "its output is quantized for the int8 KV cache and attention GEMMs"


def is_smoothquant_checkpoint(checkpoint: Checkpoint) -> bool:
    config = checkpoint.config
    return config.get("architectures") == [ARCHITECTURE] or (
        config.get("model_type") == "opt"
        and any(name.endswith(".qk_bmm.a") for name in checkpoint.tensors)
    )


def check_config(config: Any) -> None:
    required_settings = {
        "do_layer_norm_before": True,
        "activation_function": "relu",
        "word_embed_proj_dim": config.hidden_size,
        "enable_bias": True,
        "layer_norm_elementwise_affine": True,
    }
    for key, value in required_settings.items():
        if getattr(config, key) != value:
            raise FormatError(
                f"SmoothQuant's int8 OPT needs {key}={value!r}, not {getattr(config, key)!r}. "
                "Quantize the float model with wb.quantize(model, 'smoothquant', calibration=...)."
            )


def read_model(checkpoint: Checkpoint, skeleton: nn.Module | None, engine: Engine) -> nn.Module:
    from workbench.layers.opt import PROBABILITY_QUANT_MAX, Int8Attention

    importer, groups = CheckpointImporter(checkpoint, "OPTForCausalLM", skeleton, engine), []
    check_config(importer.model.config)
    for index, layer in enumerate(importer.model.model.decoder.layers):
        name = f"model.decoder.layers.{index}"
        attention_name = f"{name}.self_attn"
        qk_scale, pv_scale = (
            importer.pop_finite_tensor(
                f"{attention_name}.{bmm_name}.a", (), (1,), require_positive=True
            )
            for bmm_name in ("qk_bmm", "pv_bmm")
        )
        # With these scales, OPT's float attention over these projections is the same function.
        output_scales = {
            "q": qk_scale / layer.self_attn.scaling,
            "k": torch.ones(()),
            "v": pv_scale * PROBABILITY_QUANT_MAX,
        }
        groups.append(tuple(f"{attention_name}.{letter}_proj" for letter in output_scales))
        for projection, output_scale in zip(groups[-1], output_scales.values(), strict=True):
            importer.replace_layer(
                projection,
                SCHEME,
                _read_layer_params(importer, projection, output_scale),
                ATTENTION_INPUT_NOTE,
            )
        importer.replace_layer(
            f"{name}.fc1", SCHEME, _read_layer_params(importer, f"{name}.fc1", torch.ones(()))
        )
        for float_output_name in (f"{attention_name}.out_proj", f"{name}.fc2"):
            importer.replace_layer(
                float_output_name, SCHEME, _read_layer_params(importer, float_output_name, None)
            )
        layer.self_attn = Int8Attention(layer.self_attn)
        factors = [
            *(1 / output_scale for output_scale in output_scales.values()),
            qk_scale,
            pv_scale,
        ]
        importer.remaining_tensors[f"{attention_name}.factors"] = torch.stack(factors)
    return importer.finalize_model(groups)


def _read_layer_params(
    importer: CheckpointImporter, name: str, output_scale: Tensor | None
) -> QuantizedLayerParams:
    """Read layer `name`. `output_scale` is None if the saved layer's output was float."""
    out_features, in_features = importer.model.get_submodule(name).weight.shape
    quantized_weight = importer.pop_tensor(
        f"{name}.weight", torch.int8, (out_features, in_features)
    )
    scale = importer.pop_finite_tensor(f"{name}.a", (), (1,))
    if output_scale is None:
        bias = importer.pop_finite_tensor(f"{name}.bias", (out_features,), (1, out_features))
    else:
        bias = importer.pop_tensor(f"{name}.bias", torch.int8, (out_features,), (1, out_features))
        bias, scale = (
            bias * importer.pop_finite_tensor(f"{name}.b", (), (1,)) * output_scale,
            scale * output_scale,
        )
    return QuantizedLayerParams(
        quantized_weight=quantized_weight,
        weight_scale=scale.expand(out_features, 1),
        bias=bias,
        input_qparams=QParams(torch.ones(()).float(), torch.tensor(128).float(), 0, 255),
    )
