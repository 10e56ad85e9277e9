"""Python evaluates an annotation only when it is read, so it may name an undefined type."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import pytest
import torch
from torch import nn

import workbench as wb
from tests.support import build_mlp, compute_sqnr_db
from workbench.search.fingerprint import compute_fingerprint

if TYPE_CHECKING:
    from torch import Tensor


class Annotated(nn.Module):
    scale: Tensor

    def __init__(self):
        super().__init__()
        self.body = build_mlp()

    def forward(self, x: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        return self.body(x)


def test_undefined_annotations_do_not_break_quantize_fuse_qat_or_save(tmp_path):
    model, x = nn.Sequential(Annotated()), torch.randn(8, 32)
    q = wb.quantize(model, calibration=[[x, torch.zeros(8)]])
    assert compute_sqnr_db(model(x), (fused := wb.fuse(q))(x)) > 25
    assert not fused.report().fallbacks
    assert compute_sqnr_db(model(x), wb.convert(wb.prepare_qat(model, calibration=[x]))(x)) > 25
    assert wb.diagnose(model[0], wb.quantize(model[0]), [x]).sqnr_db > 25
    wb.save(q, tmp_path)
    assert wb.load(tmp_path, model)(x).equal(q(x))


@pytest.mark.slow
@pytest.mark.parametrize("export_format", ["onnx", "pte", "pt2"])
def test_undefined_annotations_do_not_break_export(export_format, tmp_path):
    x = torch.randn(8, 32)
    q = wb.quantize(Annotated(), wb.QConfig.preset("auto", target=export_format), calibration=[x])
    assert wb.export(q, x, tmp_path / f"model.{export_format}").sqnr_db > 25


def test_fingerprint_is_stable_before_and_after_annotations_are_read():
    @dataclass
    class Settings[T]:
        width: int = 32

    model = Annotated()
    model.settings = Settings()
    initial_fingerprint = compute_fingerprint(model)
    assert Settings.__annotations__ == {"width": int}
    assert compute_fingerprint(model) == initial_fingerprint
    model.settings.width = 64
    assert compute_fingerprint(model) != initial_fingerprint
