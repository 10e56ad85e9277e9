"""wb.export. docs/export.md describes the formats."""

from workbench.exporters.driver import export
from workbench.exporters.result import Export

__all__ = ["Export", "export"]
