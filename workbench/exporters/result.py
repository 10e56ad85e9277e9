"""The result types of the exporters."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from workbench.core.tabular import Row, Tabular

Runner = Callable[[Sequence[Tensor]], Sequence[Tensor]]
Shape = tuple[int | str, ...]  # a string names a dynamic size


class WrittenModel(NamedTuple):
    """A model file, loaded in its runtime."""

    runtime: str
    run: Runner
    int8_ops: Counter[str]
    other_ops: Counter[str]
    differences: list[str]
    libraries: tuple[Path, ...] = ()  # shared libraries that a C++ program must also link


@dataclass(frozen=True, kw_only=True, repr=False)
class Export(Tabular):
    """The result of `wb.export`.

    Attributes:
        path: The model file.
        samples: The directory of sample inputs, expected outputs and the C++ program.
        runtime: The name and version of the runtime that verified the file.
        bytes: The size of the exported model.
        sqnr_db: The lowest SQNR of the runtime's outputs against the quantized model's.
        inputs: The shape of each input, by name. A string denotes a dynamic size.
        outputs: The output names, in order.
        int8_ops: The count of each int8 operator in the graph that the runtime runs.
        other_ops: The count of each other operator in that graph.
        differences: Where the runtime's arithmetic differs from the workbench's, by layer.
    """

    path: Path
    samples: Path
    runtime: str
    bytes: int
    sqnr_db: float
    inputs: Mapping[str, Shape]
    outputs: tuple[str, ...]
    int8_ops: Mapping[str, int]
    other_ops: Mapping[str, int]
    differences: tuple[str, ...]

    def headline(self) -> str:
        shapes = ", ".join(
            f"{name} [{', '.join(map(str, shape))}]" for name, shape in self.inputs.items()
        )
        accuracy = "exactly" if self.sqnr_db == math.inf else f"to {self.sqnr_db:.1f} dB"
        return (
            f"{self.path.name} is {self.bytes / 1e6:.3g} MB. In {self.runtime} it matches the "
            f"quantized model {accuracy}. It takes {shapes}. Samples and a C++ program that checks "
            f"them are in {self.samples.name}."
        )

    def table(self) -> list[Row]:
        rows: list[Row] = [{"int8 op": op, "count": count} for op, count in self.int8_ops.items()]
        return rows or [{"int8 op": "none", "count": 0}]

    def footnotes(self) -> tuple[str, ...]:
        other_op_counts = ", ".join(f"{count} {op}" for op, count in self.other_ops.items())
        return *self.differences, f"Other ops: {other_op_counts or 'none'}."
