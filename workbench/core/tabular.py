"""A result that renders as a headline and a table, in a terminal and in a notebook."""

import html
from abc import ABC, abstractmethod
from typing import Any

from tabulate import tabulate

Row = dict[str, Any]


def _format_cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"
    return "" if value is None else str(value)


class Tabular(ABC):
    @abstractmethod
    def headline(self) -> str:
        """Return the main result in one or two sentences."""

    @abstractmethod
    def table(self) -> list[Row]:
        """Return one dict for each row, in a form that pandas.DataFrame accepts."""

    def footnotes(self) -> tuple[str, ...]:
        """Return the notes that are shown below the table."""
        return ()

    def _format_table(self, style: str) -> str:
        rows = [{key: _format_cell(value) for key, value in row.items()} for row in self.table()]
        return tabulate(rows, "keys", style, disable_numparse=True)  # "html" escapes every cell

    def __repr__(self) -> str:
        return "\n\n".join([self.headline(), self._format_table("simple"), *self.footnotes()])

    def _repr_html_(self) -> str:
        headline, *notes = (
            f"<p>{html.escape(text)}</p>" for text in (self.headline(), *self.footnotes())
        )
        # The classes stop Jupyter from typesetting a name with dollar signs as mathematics.
        return (
            '<div class="workbench-result tex2jax_ignore mathjax_ignore">'
            f"{headline}{self._format_table('html')}{''.join(notes)}</div>"
        )
