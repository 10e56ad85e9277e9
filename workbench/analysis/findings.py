"""The result types of wb.diagnose."""

import html
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from workbench.analysis.plots import charts
from workbench.analysis.plots.figure import Plot
from workbench.analysis.result import Result, Row
from workbench.quantization.qconfig import QConfig, create_float_overrides


@dataclass(frozen=True)
class Recipe:
    """The arguments for requantizing on the default engine. `str()` gives the line of Python."""

    qconfig: QConfig
    source: str  # a Python expression that evaluates to `qconfig`
    data: str = "calibration"  # the variable to calibrate on: "calibration" or "inputs"
    wrapper: str = ""  # "wb.fuse" or "torch.compile"

    def replace_options(self, changes: Mapping[str, Any]) -> Recipe:
        arguments = ", ".join(f"{key}={value!r}" for key, value in changes.items())
        source = f"{self.source}.replace({arguments})"
        return replace(self, qconfig=self.qconfig.replace(**changes), source=source)

    def keep_layers_in_float(self, names: Iterable[str]) -> Recipe:
        overrides = create_float_overrides(names)
        source = f"{self.source}.with_overrides({overrides!r})"
        return replace(self, qconfig=self.qconfig.with_overrides(overrides), source=source)

    def __str__(self) -> str:
        call = f"wb.quantize(model, {self.source}, calibration={self.data})"
        return f"q = {self.wrapper}({call})" if self.wrapper else f"q = {call}"


@dataclass(frozen=True)
class Finding:
    """One cause of error or latency, with its measured evidence and a fix."""

    kind: str
    problem: str
    evidence: str
    recipe: Recipe
    gain_db: float = 0.0  # the measured SQNR gain of the fix, for an accuracy finding
    time_share: float = 0.0  # the fraction of the time affected, for a speed finding

    @property
    def fix(self) -> str:
        """A line of Python that uses the variables `model`, `q`, `calibration` and `inputs`."""
        return str(self.recipe)


@dataclass(frozen=True, repr=False)
class Diagnosis(Result):
    """The findings for a quantized model, and the SQNR of its output."""

    findings: tuple[Finding, ...]  # accuracy before speed, each in descending severity
    sqnr_db: float

    def headline(self) -> str:
        sqnr_text = f"The output is {self.sqnr_db:.1f} dB from float."
        if not self.findings:
            return f"No problem found. {sqnr_text}"
        return f"{self.findings[0].problem} {sqnr_text}"

    def table(self) -> list[Row]:
        return [
            {"problem": finding.problem, "evidence": finding.evidence, "fix": finding.fix}
            for finding in self.findings
        ]

    def plot(self) -> Plot:
        gains = {finding.kind: finding.gain_db for finding in self.findings}
        return charts.plot_layer_bars(gains, "accuracy that the fix wins back, in dB", "finding")

    def __repr__(self) -> str:
        entries = (
            f"{rank}. {finding.problem}\n   {finding.evidence}\n   {finding.fix}"
            for rank, finding in enumerate(self.findings, 1)
        )
        return "\n\n".join([self.headline(), *entries])

    def _format_table(self, style: str) -> str:
        items = "".join(f"<li>{to_html(finding)}</li>" for finding in self.findings)
        return f"<ol>{items}</ol>"


def to_html(finding: Finding) -> str:
    problem, evidence, fix = map(html.escape, (finding.problem, finding.evidence, finding.fix))
    return f"<p><b>{problem}</b> {evidence}<br><code>{fix}</code></p>"
