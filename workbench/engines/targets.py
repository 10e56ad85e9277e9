"""The constraints of the engine or export format that a model is quantized for."""

from dataclasses import dataclass

from workbench.engines.registry import ENGINE_NAMES
from workbench.engines.torch_ao.backend import TORCH_AO_ENGINE_NAMES

EXPORT_FORMATS = ("onnx", "pte", "pt2")


@dataclass(frozen=True, kw_only=True)
class Target:
    """The properties of a `QConfig.target`. The defaults describe the workbench kernels."""

    # For a CPU with no exact int8 dot product: how many products its fastest loop adds in int16.
    int16_accumulation_length: int = 0
    # Whether the runtime adds adjacent products in int16 whatever the weights are.
    adds_pairs_in_int16: bool = False
    # Whether it takes a weight of -128. XNNPACK does not, and batch norm folding may negate a row.
    has_full_weight_range: bool = True
    has_per_token_scales: bool = True
    # Whether a static layer can switch to dynamic scales for a sample outside its range.
    has_dynamic_fallback: bool = True
    # Whether a convolution applies its input multiplier without a separate pass in float.
    has_fused_conv_smoothing: bool = True


TARGETS: dict[str, Target] = {
    **dict.fromkeys((*ENGINE_NAMES, *EXPORT_FORMATS), Target()),
    **dict.fromkeys(TORCH_AO_ENGINE_NAMES, Target(has_dynamic_fallback=False)),
    "avx2": Target(int16_accumulation_length=8),
    "onnx": Target(
        adds_pairs_in_int16=True,
        has_full_weight_range=False,
        has_per_token_scales=False,
        has_dynamic_fallback=False,
        has_fused_conv_smoothing=False,
    ),
    "pte": Target(
        has_full_weight_range=False, has_dynamic_fallback=False, has_fused_conv_smoothing=False
    ),
}


def get_target(name: str | None) -> Target:
    return Target() if name is None else TARGETS[name]
