"""SmoothQuant's `act_scales`, the per-channel absmax of each linear layer's input."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from workbench.core.errors import DataError
from workbench.core.pickles import is_state_dict, read_pickle
from workbench.quantization.observers import Observer
from workbench.quantization.plan import LayerPlan
from workbench.quantization.prepared_model import PreparedModel
from workbench.quantization.stats import CalibrationStats, SiblingGroup

SUFFIXES = (".pt", ".pth")


def _is_absmax_vector(value: object) -> bool:
    return isinstance(value, Tensor) and value.dim() == 1 and value.is_floating_point()


def read_act_scales(path: str | PathLike[str]) -> dict[str, Tensor]:
    try:
        scales = read_pickle(path := Path(path).expanduser())
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise DataError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except Exception as error:
        raise DataError(
            f"{path} is damaged, or holds more than tensors, and no code is run from a file. "
            "Copy or make the act_scales file again."
        ) from error
    if not (
        is_state_dict(scales, path) and scales and all(map(_is_absmax_vector, scales.values()))
    ):
        raise DataError(
            f"{path} is not an act_scales file, which maps each linear layer's name to a vector "
            "of floats. If it holds batches, load them and pass those."
        )
    return {name: absmax.clone() for name, absmax in scales.items()}  # releases the memory map


def resolve_act_scales(calibration: Any, prepared: PreparedModel) -> Mapping[str, Tensor] | None:
    """Return the act_scales that `calibration` is or names, or None if it holds batches."""
    if isinstance(calibration, str | PathLike) and Path(calibration).suffix.lower() in SUFFIXES:
        return read_act_scales(calibration)
    if not isinstance(calibration, Mapping) or not all(
        map(_is_absmax_vector, calibration.values())
    ):
        return None
    # A mapping can also be a single batch, but then its keys are argument names.
    names = [str(key) for key in calibration if not str(key).isidentifier()]
    return calibration if any(name.endswith(tuple(prepared.layers)) for name in names) else None


def convert_act_scales(scales: Mapping[str, Tensor], prepared: PreparedModel) -> CalibrationStats:
    """Return statistics with ranges but no rows, which allow no search, GPTQ or error check."""
    modules = dict(prepared.model.named_modules(remove_duplicate=False))
    if unknown_names := [name for name in scales if name not in modules]:
        raise DataError(
            f"The act_scales name {unknown_names[0]!r}, which this model does not have: its layers "
            f"are named like {list(prepared.layers)[-1:]}. Use the file made for this model and "
            "its class."
        )
    groups: list[SiblingGroup] = []
    for plan in (plan for plan in prepared.plans_to_calibrate if plan.uses_calibration):
        _check_settings(plan)
        if plan.name not in scales:
            if plan.geometry.kind == "linear" or plan.needs_calibration:
                raise DataError(
                    f"The act_scales have no entry for {plan.name!r}. Use the file made for this "
                    "model, give that layer the override 'dynamic', or calibrate on batches."
                )
            continue
        absmax = _validate_absmax(plan, scales[plan.name])
        for group in groups:  # siblings saw the same tensor, so their entries are equal
            settings = prepared.initial_plans[group.layer_names[0]].input_settings
            if settings == plan.input_settings and group.observer.absmax.equal(absmax):
                break
        else:
            groups.append(group := SiblingGroup(Observer.from_absmax(absmax)))
        group.layer_names.append(plan.name)
    return CalibrationStats(has_data=True, groups=tuple(groups))


def _check_settings(plan: LayerPlan) -> None:
    config = plan.config
    if config.activations == "auto":
        return
    if config.activations == "static" and config.observer != "minmax":
        setting, hint = f"the {config.observer} observer", "observer='minmax'"
    elif config.rounding != "nearest":
        setting, hint = f"{config.rounding} rounding", "rounding='nearest'"
    elif config.min_sqnr_db is not None:
        setting, hint = "min_sqnr_db", "min_sqnr_db=None"
    else:
        return
    raise DataError(
        f"act_scales hold only each channel's absmax, and {setting} needs real inputs. "
        f"Calibrate on batches, or use {hint}."
    )


def _validate_absmax(plan: LayerPlan, absmax: Tensor) -> Tensor:
    if len(absmax) != plan.geometry.in_channels:
        raise DataError(
            f"The act_scales have {len(absmax)} channels for {plan.name!r}, which takes "
            f"{plan.geometry.in_channels}. Use the file made for this model."
        )
    absmax = absmax.detach().to(plan.layer.module.weight.device, torch.float32, copy=True)
    if not (absmax.isfinite() & (absmax >= 0)).all() or not absmax.any():
        raise DataError(
            f"The act_scales for {plan.name!r} are not magnitudes: they are negative, NaN, "
            "infinite or all zero. Make the file again, with the model in float32."
        )
    return absmax
