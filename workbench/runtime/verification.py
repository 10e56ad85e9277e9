"""Checks a fused graph against the unfused model, on the first call that it serves."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from workbench.core.metrics import compute_sqnr_db

# A last bit can move an int8 value by one, so a correct graph differs by the quantization noise.
MIN_MATCH_DB = 12.0
# A tiny output can be near zero by chance, so a graph is rejected only after several mismatches.
MAX_MISMATCH_COUNT = 3


class MismatchError(RuntimeError):
    """A graph does not compute what its model does."""


def require_match(expected: Sequence[Any], actual: Sequence[Any]) -> None:
    """Raise MismatchError if shapes or dtypes differ, or a float's SQNR is below MIN_MATCH_DB.

    Integer values, such as class indices, are not compared: any rounding difference can flip them.
    """
    expected, actual = ([x for x in xs if isinstance(x, Tensor)] for xs in (expected, actual))
    if [(x.shape, x.dtype) for x in expected] != [(x.shape, x.dtype) for x in actual]:
        raise MismatchError("its graph's outputs differ from the unfused model's in shape or dtype")
    for reference, result in zip(expected, actual, strict=True):
        if not reference.is_floating_point():
            continue
        if (sqnr_db := compute_sqnr_db(reference, result)) < MIN_MATCH_DB:
            raise MismatchError(f"its graph matches the unfused model to only {sqnr_db:.0f} dB")
