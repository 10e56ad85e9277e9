import sys
from types import ModuleType

import pytest

from workbench.core.model_state import is_library_module


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("vendored/__init__.py", True),
        ("single_file.py", True),
        ("user_package/__init__.py", False),
        ("file.py", False),
    ],
)
def test_library_outside_site_packages_is_told_from_user_code(
    tmp_path, monkeypatch, path, expected
):
    """Scanning a library's code as the user's would make wb.fuse walk all of torch."""
    (metadata_directory := tmp_path / "vendored-1.0.dist-info").mkdir()
    (metadata_directory / "RECORD").write_text("vendored/__init__.py,,\nsingle_file.py,,\n")
    module = ModuleType("candidate")
    module.__file__ = str(tmp_path / path)
    monkeypatch.setitem(sys.modules, "candidate", module)
    assert is_library_module("candidate.submodule") == expected
