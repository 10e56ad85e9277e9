"""wb.quantize."""

from torch import nn

from workbench.core.modules import get_model_device, use_default_tensor_modes
from workbench.engines.registry import choose_engine
from workbench.quantization.calibration import CalibrationData
from workbench.quantization.pipeline import QuantizationPipeline
from workbench.quantization.qconfig import QConfig, resolve_qconfig


def quantize(
    model: nn.Module,
    qconfig: str | QConfig = "auto",
    *,
    calibration: CalibrationData | None = None,
    engine: str = "auto",
    allow_saturation: bool = False,
) -> nn.Module:
    """Return an int8 copy of a float model.

    Args:
        model: The float model, which is not changed.
        qconfig: A `wb.QConfig`, or a preset: "auto", "dynamic", "static", "smoothquant",
            "weight-only", "int4", "fbgemm", "x86", "onednn" or "qnnpack".
        calibration: An iterable of batches, each a tensor, a tuple of arguments or a mapping of
            keyword arguments. SmoothQuant's act_scales, or the path of their file, also work.
            Static scales and smoothing need it, and "auto" is more accurate with it.
        engine: A name from `wb.engines()`, or "auto" for the fastest on the model's device.
        allow_saturation: Whether to run on one of torch's engines even where its int16
            accumulators can overflow, which gives wrong results.

    Returns:
        A module in eval mode that is called like `model`. `wb.summary` lists each of its layers'
        precision, with the reason for any that stayed in float.
    """
    chosen_engine = choose_engine(engine, get_model_device(model), allow_saturation)
    with use_default_tensor_modes():
        pipeline = QuantizationPipeline(model, resolve_qconfig(qconfig), calibration, chosen_engine)
        pipeline.enforce_min_sqnr()
        return pipeline.build_model()
