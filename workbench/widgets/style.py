"""Shared CSS and HTML helpers. Colours come from Jupyter's light or dark theme."""

import html

import ipywidgets as widgets

CSS = """<style>
.workbench p { line-height: 1.45; margin: 4px 0; }
.workbench img { max-width: 100%; background: white; border-radius: 4px; }
[data-jp-theme-light="false"] .workbench img { filter: invert(0.93) hue-rotate(180deg); }
.workbench table { border-collapse: collapse; line-height: 1.7; }
.workbench td, .workbench th { padding: 0 10px; text-align: left; }
.workbench tbody tr:nth-child(odd) { background: var(--jp-layout-color2); }
.workbench .workbench-result { max-height: 420px; overflow: auto; }
.workbench pre, .workbench code { line-height: 1.4; white-space: pre-wrap;
  overflow-wrap: anywhere; }
.workbench a { color: var(--jp-content-link-color); text-decoration: underline; }
.workbench-error, .workbench-note { padding: 6px 10px; white-space: pre-wrap;
  border-left: 4px solid var(--jp-warn-color1); background: var(--jp-layout-color2); }
.workbench-error { border-color: var(--jp-error-color1); }
.workbench-cards { display: flex; gap: 12px; margin: 6px 0; }
.workbench-cards div { flex: 1; min-width: 0; padding: 8px 14px; line-height: 1.35;
  border-radius: 6px; border: 1px solid var(--jp-border-color2); }
.workbench-cards b { display: block; font-size: 1.9em; }
.workbench-cards pre { margin-top: 8px; min-height: 6em; max-height: 24em; overflow: auto;
  word-break: normal !important; }
.workbench-cards mark { color: inherit; background: #e69f0040; }
.workbench-row { display: grid; grid-template-columns: 1fr repeat(3, 7em); white-space: nowrap; }
.workbench-row span { overflow: hidden; text-overflow: ellipsis; }
</style>"""
WIDE_LAYOUT = {"width": "34em"}


def render_paragraph(text: str, kind: str = "") -> str:
    attributes = f' role="alert" class="workbench-{kind}"' if kind else ""
    return f"<p{attributes}>{html.escape(text)}</p>"


def render_heading(text: str) -> str:
    return f'<h4 style="margin:8px 0 0">{html.escape(text)}</h4>'


class Panel(widgets.VBox):
    """A container that includes the CSS, so that it also renders correctly on its own."""

    def __init__(self, children: list[widgets.Widget]) -> None:
        super().__init__([widgets.HTML(CSS, layout={"display": "none"}), *children])
        self.add_class("workbench").add_class("mathjax_ignore")
