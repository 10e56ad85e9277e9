"""An export matches the model at every size that it accepts, and rejects other sizes."""

from collections import OrderedDict

import pytest
import torch
from torch import nn

import workbench as wb
from tests.support import FunctionModule, compute_sqnr_db, create_extended_param
from workbench.exporters.driver import import_exporter

pytestmark = [
    pytest.mark.slow,
    pytest.mark.parametrize("export_format", ["onnx", create_extended_param("pt2")]),
]


def export_function(function, export_format, directory):
    model = FunctionModule(function, linear=nn.Linear(32, 32), table=nn.Buffer(torch.randn(24, 32)))
    q = wb.quantize(model, wb.QConfig(target=export_format))
    result = wb.export(q, torch.randn(2, 16, 32), directory / f"model.{export_format}")
    return q, result, import_exporter(export_format).load_runner(result.path)


def test_slice_matches_at_shorter_and_longer_lengths(export_format, tmp_path):
    def forward(module, x):
        return module.linear(x[:, -32:]).mean(1) + module.linear(x[:, :8]).mean(1)

    q, _, runner = export_function(forward, export_format, tmp_path)
    for length in 3, 16, 33, 100:
        x = torch.randn(3, length, 32)
        assert compute_sqnr_db(q(x), runner([x])[0]) > 30


@pytest.mark.parametrize(
    "takes_branch", [lambda length: length > 40, lambda length: length == 7], ids=["long", "seven"]
)
def test_length_that_selects_a_branch_is_fixed(export_format, takes_branch, tmp_path):
    q, result, runner = export_function(
        lambda module, x: module.linear(x) * (-1 if takes_branch(x.shape[1]) else 1),
        export_format,
        tmp_path,
    )
    assert list(result.inputs.values()) == [("batch", 16, 32)]
    assert "sizes are fixed, since: the graph" in result.differences[-1]
    assert compute_sqnr_db(q(x := torch.randn(5, 16, 32)), runner([x])[0]) > 30
    with pytest.raises(Exception, match=r"(?i)got:? 7"):
        runner([torch.randn(2, 7, 32)])


def test_export_rejects_length_that_model_rejects(export_format, tmp_path):
    q, _, runner = export_function(
        lambda module, x: module.linear(x + module.table[: x.shape[1]]), export_format, tmp_path
    )
    assert compute_sqnr_db(q(x := torch.randn(1, 24, 32)), runner([x])[0]) > 30
    with pytest.raises(Exception, match="25"):
        runner([torch.randn(1, 25, 32)])


def test_special_characters_in_layer_names_are_escaped(export_format, tmp_path):
    model = nn.Sequential(
        OrderedDict([('12" head\\\n', nn.Linear(32, 32)), ("'é'", nn.LayerNorm(32))])
    )
    assert (
        wb.export(
            wb.quantize(model), torch.randn(4, 32), tmp_path / f"model.{export_format}"
        ).sqnr_db
        > 30
    )
