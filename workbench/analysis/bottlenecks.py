"""The performance findings of wb.diagnose, derived from a profile."""

from collections.abc import Iterator
from dataclasses import replace

from workbench.analysis.findings import Finding, Recipe
from workbench.analysis.profile import Profile
from workbench.engines.registry import get_best_engine

MAX_SLOWDOWN = 1.5  # int8 time divided by float time
MIN_OVERHEAD_FRACTION = 0.1  # of the int8 model's time
MIN_OUTSIDE_FRACTION = 0.7  # of the float model's time
MIN_SIGNIFICANT_MS = 0.05  # a shorter time is profiler noise


def _find_slow_int8_ops(profile: Profile, recipe: Recipe, engine_names: set[str]) -> Finding | None:
    times = {repr(name): (layer.int8_ms, layer.float_ms) for name, layer in profile.layers.items()}
    for op, ms in profile.int8_outside.items():
        if op.startswith("quantized::"):
            times[op] = ms, profile.float_outside.get(op.replace("quantized::", "aten::"), 0)
    overheads_ms = {
        label: int8_ms - float_ms
        for label, (int8_ms, float_ms) in times.items()
        if int8_ms > MAX_SLOWDOWN * float_ms > 0
    }
    fraction = sum(overheads_ms.values()) / (profile.int8_ms or 1)
    if fraction < MIN_OVERHEAD_FRACTION or sum(overheads_ms.values()) < MIN_SIGNIFICANT_MS:
        return None
    worst_label = max(overheads_ms, key=overheads_ms.__getitem__)
    int8_ms, float_ms = times[worst_label]
    evidence = (
        f"{worst_label} takes {int8_ms:.3g} ms, against {float_ms:.3g} ms in float. "
        f"Such ops lose {fraction:.0%} of the time."
    )
    if engine_names == {get_best_engine().name}:
        slow_names = (name for name in profile.layers if repr(name) in overheads_ms)
        recipe = recipe.keep_layers_in_float(slow_names)
    else:
        recipe = replace(recipe, wrapper="wb.fuse")
    problem = "Some int8 ops are slower than float."
    return Finding("slower than float", problem, evidence, recipe, time_share=fraction)


def _find_non_gemm_bottleneck(profile: Profile, recipe: Recipe) -> Finding | None:
    layers = profile.layers.values()
    gemm_ms = sum(layer.float_ms for layer in layers if layer.multiplies)
    fraction = 1 - gemm_ms / (profile.float_ms or 1)
    if fraction < MIN_OUTSIDE_FRACTION or fraction * profile.float_ms < MIN_SIGNIFICANT_MS:
        return None
    ms_by_op = {op.removeprefix("aten::"): ms for op, ms in profile.float_outside.items()}
    ms_by_op["embeddings"] = sum(layer.float_ms for layer in layers if not layer.multiplies)
    slowest_ops = sorted(ms_by_op, key=ms_by_op.__getitem__, reverse=True)[:3]
    breakdown = ", ".join(f"{op} {ms_by_op[op] / profile.float_ms:.0%}" for op in slowest_ops)
    evidence = (
        f"{fraction:.0%} of the float model's time is outside its linear layers and convolutions "
        f"({breakdown}), so quantizing those can gain at most {1 / fraction:.2f} times. "
        "Inductor can fuse the float ops."
    )
    problem = "Most of the time is not in layers that int8 speeds up."
    recipe = replace(recipe, wrapper="torch.compile")
    return Finding("outside the layers", problem, evidence, recipe, time_share=fraction)


def find_bottlenecks(profile: Profile, recipe: Recipe, engine_names: set[str]) -> Iterator[Finding]:
    """Return the performance findings. `engine_names` are those of the model's `Int8Layer`s."""
    findings = (
        _find_slow_int8_ops(profile, recipe, engine_names),
        _find_non_gemm_bottleneck(profile, recipe),
    )
    return filter(None, findings)
