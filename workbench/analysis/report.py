"""wb.report: results as one self-contained HTML page."""

import base64
import html
from collections.abc import Mapping

from workbench.analysis.plots.figure import Plot
from workbench.analysis.result import Result

STYLESHEET = """\
body { font: 15px/1.5 sans-serif; max-width: 64em; margin: 2em auto; padding: 0 1em; }
img { max-width: 100%; } td, th { padding: 0 10px; text-align: left; }
tbody tr:nth-child(odd), pre { background: #f2f2f2; }
pre { padding: 1em; white-space: pre-wrap; }"""


def render_image(plot: Plot, description: str) -> str:
    encoded = base64.b64encode(plot._repr_svg_().encode()).decode()
    return f'<img alt="{html.escape(description)}" src="data:image/svg+xml;base64,{encoded}">'


def render_chart_and_table(result: Result) -> str:
    return (
        render_image(result.plot(), result.headline()) if result.table() else ""
    ) + result._repr_html_()


def report(results: Mapping[str, Result], title: str = "int8 report", code: str = "") -> str:
    """Render results as one self-contained HTML page, with the plot and table of each.

    Args:
        results: A mapping from section titles to results, such as those of `wb.compare`.
        title: The title of the page.
        code: Python source to show in a last section, if it is not empty.

    Returns:
        The HTML text. No file is written.
    """
    sections = [
        f"<h2>{html.escape(name)}</h2>{render_chart_and_table(result)}"
        for name, result in results.items()
    ]
    if code:
        sections.append(f"<h2>As Python</h2><pre>{html.escape(code)}</pre>")
    return (
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{html.escape(title)}</title>'
        f"<style>{STYLESHEET}</style><h1>{html.escape(title)}</h1>{''.join(sections)}</html>"
    )
