"""The Runs tab's Export button under a dashboard's access policy."""

import html

import pytest
import torch

import workbench as wb
from tests.support import build_mlp, needs_onnx
from workbench.loading.sources import AccessPolicy

pytestmark = pytest.mark.slow


@needs_onnx
def test_dashboard_exports_only_inside_root_directory(tmp_path):
    (root := tmp_path / "shown").mkdir()
    (outside := tmp_path / "outside").mkdir()
    bench = wb.Workbench(build_mlp(), list(torch.randn(4, 8, 32)), access=AccessPolicy(root))
    bench.wait(600)
    bench.quantize()
    bench.wait(600)

    bench.runs.output_directory.value = str(outside)  # hidden, but a client can still set it
    bench.runs.export.click()
    bench.wait(600)
    (path,) = root.glob("saved/*/model.onnx")
    assert "In ONNX Runtime" in bench.runs.exported.value
    assert str(tmp_path) not in html.unescape(bench.runs.exported.value)
    line = f"wb.export(q, inputs[0], {str(path.relative_to(root))!r})"
    assert line in bench.runs.view.run.value.code

    (root / "saved").rename(root / "earlier")
    (root / "saved").symlink_to(outside)
    bench.runs.export.click()
    bench.wait(600)
    assert "outside this dashboard" in bench.worker.message.value
    assert not any(outside.iterdir())
