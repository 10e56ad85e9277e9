"""Runs a call unfused when a tensor that the graph keeps in uint8 cannot hold its values."""

from collections.abc import Callable
from typing import Any

from workbench.engines.registry import count_dynamic_fallbacks

# How the kernels' error messages begin in that case.
OUT_OF_RANGE_MESSAGE = "Values outside the calibrated range reached"
NOT_FINITE_MESSAGE = "NaN or infinity reached"


def needs_unfused_run(error: Exception) -> bool:
    return OUT_OF_RANGE_MESSAGE in str(error) or NOT_FINITE_MESSAGE in str(error)


def run_with_fallback(
    run_fused: Callable[[], Any],
    run_unfused: Callable[[], Any],
    on_out_of_range: Callable[[], None],
) -> Any:
    fallback_count = count_dynamic_fallbacks()
    try:
        output = run_fused()
    except (ValueError, RuntimeError) as error:
        if not needs_unfused_run(error):
            raise
        if OUT_OF_RANGE_MESSAGE in str(error):
            on_out_of_range()
        return run_unfused()
    if count_dynamic_fallbacks() != fallback_count:
        on_out_of_range()
    return output
