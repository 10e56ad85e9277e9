"""The base class of analysis results: frozen values with a table, a plot and a notebook view."""

from abc import abstractmethod
from typing import TYPE_CHECKING

from workbench.core.tabular import Row, Tabular

if TYPE_CHECKING:
    from workbench.analysis.plots.figure import Plot

__all__ = ["Result", "Row"]


class Result(Tabular):
    @abstractmethod
    def plot(self) -> Plot:
        """Draw the result, without pyplot.

        Returns:
            A matplotlib figure, which a notebook displays as SVG.
        """
