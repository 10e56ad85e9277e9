"""Bounds on config values, which could otherwise demand unlimited time and memory."""

import copy
import math
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

Ranges = dict[str, tuple[float, float]]  # (min, max) by a regex for the setting's name

MODEL_RANGES: Ranges = {
    # transformers loops over these, some of them while it parses the config.
    r"(^|_)(layers?|depths?|blocks)$": (-math.inf, 1000),
    r"^num_labels$": (-math.inf, 10**6),
    # These affect no weight's shape, so an invalid value would fail only in forward.
    r"(^|_)heads?$": (0, math.inf),
    r"^(attention_)?dropout$": (0, 1),
}
# transformers checks the types of all but these.
SETTING_TYPES: dict[str, Any] = {
    "model_type": str | None,
    "output_hidden_states": bool | list | None,
}
IMAGE_RANGES: Ranges = {r"^(height|width|shortest_edge)$": (0, 8192), r"^crop_pct$": (0.1, 10)}
MAX_VALUES_PER_BYTE = 16  # 2-bit weights, each with four tied names
MAX_UNSAVED_VALUES = 2**27  # for masks and tables that are computed, and not saved


def check_settings(settings: Any, ranges: Ranges = MODEL_RANGES, key: str = "") -> None:
    """Raise ValueError if `settings`, a config's parsed JSON, has a value outside `ranges`."""
    if isinstance(settings, dict):
        for name, value in settings.items():
            if not isinstance(value, SETTING_TYPES.get(name, object)):
                raise ValueError(f"{name} cannot be of type {type(value).__name__}")
            if name != "label2id":  # its keys are arbitrary labels, not settings
                check_settings(value, ranges, str(name))
    elif isinstance(settings, list):
        for value in settings:
            check_settings(value, ranges, key)
    elif isinstance(settings, int | float):
        for pattern, (min_value, max_value) in ranges.items():
            if not min_value <= settings <= max_value and re.search(pattern, key):
                raise ValueError(f"{key} is not from {max(min_value, 0)} to {max_value}")


def check_size(build_model: Callable[[Any], nn.Module], config: Any, weight_bytes: int) -> None:
    """Raise ValueError if `build_model(config)` is far too large for `weight_bytes`."""
    from transformers import initialization

    with torch.device("meta"), initialization.meta_device_safe_creation_ops():
        model = build_model(copy.deepcopy(config))
    value_count = sum(tensor.numel() for tensor in (*model.parameters(), *model.buffers()))
    if value_count > MAX_VALUES_PER_BYTE * weight_bytes + MAX_UNSAVED_VALUES:
        raise ValueError(
            f"the config asks for {value_count:,} values, "
            f"but the weights are {weight_bytes:,} bytes"
        )
