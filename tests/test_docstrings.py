"""help() and JupyterLab's tooltip must be enough to call the public API."""

import inspect
import re
from annotationlib import Format

import pytest

import workbench as wb
from workbench import widgets

QCONFIG_METHODS = "preset", "replace", "with_overrides", "to_json", "from_json"
PUBLIC_CALLABLES = {
    **{name: getattr(wb, name) for name in wb.__all__ if not name.endswith(("Error", "Warning"))},
    **{f"QConfig.{name}": getattr(wb.QConfig, name) for name in QCONFIG_METHODS},
    **{f"widgets.{name}": getattr(widgets, name) for name in widgets.__all__},
}


@pytest.mark.parametrize("name", PUBLIC_CALLABLES)
def test_docstring_describes_every_parameter(name):
    value = PUBLIC_CALLABLES[name]
    assert value.__doc__
    function = value.__init__ if inspect.isclass(value) else value
    parameters = inspect.signature(function, annotation_format=Format.FORWARDREF).parameters
    documented_names = set(re.findall(r"^\s+\**(\w+):", value.__doc__, re.MULTILINE))
    assert parameters.keys() - {"self"} <= documented_names
