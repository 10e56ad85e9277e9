"""The input sizes that a traced program assumes, and that the exported file does not check."""

from collections.abc import Iterator
from typing import Any

import sympy
from torch.export import ExportedProgram

MAX_TESTED_SIZE = 8200
SCANNED_SIZES = range(2, 66)
MAX_TESTED_SIZE_COUNT = 6  # per axis


def is_fixed(size: Any) -> bool:
    return type(size) is int or size.node.expr.is_number


def get_fake_inputs(program: ExportedProgram) -> list[Any]:
    names = program.graph_signature.user_inputs
    return [
        node.meta["val"]
        for node in program.graph.find_nodes(op="placeholder")
        if node.name in names
    ]


def get_size_limits(program: ExportedProgram, size: Any) -> tuple[int, int | None] | None:
    """Return the minimum and maximum of a dynamic `size`. A maximum of None is unbounded."""
    if (limits := program.range_constraints.get(size.node.expr)) is None:
        return None
    return int(limits.lower), int(limits.upper) if limits.upper.is_Integer else None


def iter_excluded_sizes(program: ExportedProgram) -> Iterator[tuple[int, int, int]]:
    """Yield (input index, axis, size) for sizes that one of the tracer's guards excludes."""
    for index, fake_input in enumerate(get_fake_inputs(program)):
        for axis, size in enumerate(fake_input.shape):
            if not is_fixed(size) and size.node.expr.is_Symbol:
                for excluded_size in sorted(_find_guard_violations(size.node))[
                    :MAX_TESTED_SIZE_COUNT
                ]:
                    yield index, axis, excluded_size


def _find_guard_violations(node: Any) -> set[int]:
    symbol, shape_env, violations = node.expr, node.shape_env, set()
    for guard in {shape_env.replace(guard.expr) for guard in shape_env.guards}:
        if symbol not in guard.free_symbols:
            continue
        other_values = {
            other: shape_env.backed_var_to_val[other] for other in guard.free_symbols - {symbol}
        }
        guard = guard.xreplace(other_values)
        constants = (abs(int(constant)) for constant in guard.atoms(sympy.Integer))
        # Include 2 * n: just past a bound, the error of a wrong graph may still be small.
        near_constants = [size for n in constants for size in (n - 1, n, n + 1, 2 * n)]
        for candidates in SCANNED_SIZES, sorted(near_constants), sorted(near_constants)[::-1]:
            sizes = (size for size in candidates if 2 <= size <= MAX_TESTED_SIZE)
            violating_sizes = (
                n for n in sizes if guard.xreplace({symbol: sympy.Integer(n)}) == sympy.false
            )
            violations.add(next(violating_sizes, 0))
    return violations - {0}
