"""Views that display results without computing them."""

import base64
import html
from collections.abc import Callable

import ipywidgets as widgets

from workbench.analysis.benchmark import Benchmark
from workbench.analysis.compare import Comparison
from workbench.analysis.findings import Diagnosis, Finding, to_html
from workbench.analysis.report import render_chart_and_table
from workbench.analysis.result import Result
from workbench.search.runs import Runs
from workbench.widgets.style import WIDE_LAYOUT, Panel, render_paragraph

COPY_SCRIPT = "navigator.clipboard.writeText(this.nextSibling.textContent)"
MAX_RUN_COUNT = 30


class ResultView(Panel):
    """The chart and table of any result.

    Args:
        result: The result to display. If None, the view is empty until `show` is called.
    """

    def __init__(self, result: Result | None = None) -> None:
        self._content = widgets.HTML()
        super().__init__([self._content])
        self.show(result)

    def show(self, result: Result | None) -> None:
        """Replace the displayed result. Pass this as a benchmark's `on_round` for live updates.

        Args:
            result: The result to display, or None to clear the view.
        """
        self._content.value = "" if result is None else render_chart_and_table(result)


def _format_accuracy_cards(comparison: Comparison) -> list[tuple[str, str]]:
    agreement = comparison.agreement
    agreement_text = "" if agreement is None else f"; {agreement:.1%} of predictions agree"
    if comparison.perplexity is None:
        return [(f"{comparison.sqnr_db:.1f} dB", f"from float{agreement_text}")]
    # Logits keep a high SQNR even when the predictions change.
    float_perplexity, int8_perplexity = comparison.perplexity
    return [
        (
            f"{int8_perplexity / float_perplexity - 1:+.2%}",
            f"in perplexity: {float_perplexity:.4g} to {int8_perplexity:.4g}",
        ),
        (f"{comparison.kl:.2g}", f"KL divergence{agreement_text}"),
    ]


class VerdictView(Panel):
    """Speed-up, size and accuracy, followed by the findings of a diagnosis. `show` fills it in.

    Args:
        on_fix: Called with a finding when its "Apply fix" button is pressed. If None, the findings
            have no buttons.
    """

    def __init__(self, on_fix: Callable[[Finding], None] | None = None) -> None:
        self._on_fix, self._cards, self.findings = on_fix, widgets.HTML(), widgets.VBox()
        super().__init__([self._cards, self.findings])

    def show(
        self,
        comparison: Comparison | None,
        benchmark: Benchmark | None = None,
        diagnosis: Diagnosis | None = None,
    ) -> None:
        """Replace the displayed results.

        Args:
            comparison: The result of `wb.compare`. If None, the summary cards are cleared.
            benchmark: The result of `wb.benchmark`, which supplies the speed-up.
            diagnosis: The result of `wb.diagnose`, which supplies the findings.
        """
        self.findings.children = [
            self._create_finding_row(finding)
            for finding in (diagnosis.findings if diagnosis else ())
        ]
        if comparison is None:
            self._cards.value = ""
            return
        size_ratio = comparison.int8_bytes / max(comparison.float_bytes, 1)
        cards = [
            (f"{benchmark.best_speedup:.2f}x" if benchmark else "…", "the speed of float"),
            (f"{size_ratio:.0%}", f"of the size: {comparison.int8_bytes / 1e6:.3g} MB"),
            *_format_accuracy_cards(comparison),
        ]
        cards_html = "".join(
            f"<div><b>{value}</b>{html.escape(text)}</div>" for value, text in cards
        )
        no_findings_html = (
            render_paragraph("The diagnosis found no problem.")
            if diagnosis and not diagnosis.findings
            else ""
        )
        self._cards.value = f'<div class="workbench-cards">{cards_html}</div>{no_findings_html}'

    def _create_finding_row(self, finding: Finding) -> widgets.HBox:
        text = widgets.HTML(to_html(finding), layout={"flex": "1"})
        if (on_fix := self._on_fix) is None:
            return widgets.HBox([text])
        button = widgets.Button(description="Apply fix", tooltip=finding.problem)
        button.on_click(lambda _: on_fix(finding))
        return widgets.HBox([text, button])


class RunsView(Panel):
    """A comparison of the 30 newest runs, and the Python code of a selected one.

    Args:
        history: The result of `wb.runs`.
    """

    def __init__(self, history: Runs) -> None:
        self._table, self._code = ResultView(), widgets.HTML()
        self.run = widgets.Dropdown(description="Run", layout=WIDE_LAYOUT)
        self.run.observe(self._show_code, "value")
        super().__init__([self._table, self.run, self._code])
        self.show(history)

    def show(self, history: Runs) -> None:
        """Replace the displayed runs and select the newest.

        Args:
            history: The result of `wb.runs`.
        """
        runs = history.runs[:MAX_RUN_COUNT]
        self._table.show(Runs(runs))
        self.run.options = [
            (f"{index}. {run.model}, {run.qconfig}", run) for index, run in enumerate(runs, 1)
        ]
        self.run.index = 0 if runs else None

    def _show_code(self, _: object) -> None:
        button = f'<button class="jupyter-button" onclick="{COPY_SCRIPT}">Copy as Python</button>'
        self._code.value = (
            f"{button}<pre>{html.escape(self.run.value.code)}</pre>" if self.run.value else ""
        )


def render_download_link(name: str, page: str) -> str:
    encoded = base64.b64encode(page.encode()).decode()
    return f'<a download="{name}" href="data:text/html;base64,{encoded}">Download {name}</a>'
