"""Fused, saved and exported models match the unfused model, or report that they cannot."""

import copy
import os

import pytest
import torch

import workbench as wb
from tests.random_models import RandomModel
from tests.support import compute_sqnr_db, create_extended_param
from workbench.exporters.driver import import_exporter

SEED_COUNT = int(os.environ.get("RANDOM_MODEL_COUNT", 24))
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::workbench.WorkbenchWarning")]


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def quantize_random_model(seed, **changes):
    model = RandomModel(seed)
    qconfig = wb.QConfig.preset("static" if seed % 5 == 4 else "auto", **changes)
    calibration = [model.create_input(batch_size) for batch_size in (4, 2, 4, 1)]
    return model, wb.quantize(model, qconfig, calibration=calibration)


def assert_similar_accuracy(float_outputs, unfused_outputs, actual_outputs, max_loss_db):
    for expected, unfused, actual in zip(
        float_outputs, unfused_outputs, actual_outputs, strict=True
    ):
        min_sqnr_db = min(compute_sqnr_db(expected, unfused) - max_loss_db, 30)
        assert compute_sqnr_db(expected, actual) > min_sqnr_db


@pytest.mark.parametrize("seed", range(SEED_COUNT))
def test_fused_model_matches_unfused_accuracy(seed):
    model, q = quantize_random_model(seed)
    fused = wb.fuse(copy.deepcopy(q))
    for call_index, batch_size in enumerate([4, 4, 2, 4, 4, 2]):
        for module in model, q, fused:
            if call_index == 3:
                module.flag, module.settings["gain"] = False, -1.0
        inputs = [model.create_input(batch_size)] * 3
        inputs = [x.clone() for x in inputs]
        assert_similar_accuracy(model(inputs[0]), q(inputs[1]), fused(inputs[2]), max_loss_db=4)
        assert inputs[1].equal(inputs[2])
    assert (fused.counter, fused.history) == (q.counter, q.history)
    assert bool(fused.report().fallbacks) == bool(model.impure_kind)


@pytest.mark.parametrize("seed", range(SEED_COUNT))
def test_loaded_model_output_is_bitwise_equal(seed, tmp_path):
    model, q = quantize_random_model(seed)
    wb.save(q, tmp_path)
    loaded = wb.load(tmp_path, RandomModel(seed))
    for scale in 1, 1, 5:
        x = scale * model.create_input()
        assert all(map(torch.equal, q(x.clone()), loaded(x.clone())))


@pytest.mark.parametrize(
    ("export_format", "seed"),
    [
        *(("onnx", seed) for seed in range(0, SEED_COUNT, 5)),
        *(create_extended_param("onnx", seed) for seed in range(SEED_COUNT) if seed % 5),
        *(create_extended_param("pte", seed) for seed in range(2, SEED_COUNT, 11)),
        *(create_extended_param("pt2", seed) for seed in range(10, SEED_COUNT, 20)),
    ],
)
def test_export_matches_unfused_accuracy_or_is_rejected(export_format, seed, tmp_path):
    model, q = quantize_random_model(seed, target=export_format)
    path = tmp_path / f"model.{export_format}"
    if model.impure_kind and model.impure_kind.endswith("state"):
        with pytest.raises(wb.WorkbenchError, match="state between calls"):
            wb.export(q, model.create_input(), path)
        return
    (shape,) = wb.export(q, model.create_input(), path).inputs.values()
    run_exported = import_exporter(export_format).load_runner(path)
    for batch_size, length in (4, 8), (2, 5), (7, 20):
        x = model.create_input(batch_size, length)
        if all(isinstance(size, str) or size == x.shape[axis] for axis, size in enumerate(shape)):
            assert_similar_accuracy(
                model(x.clone()), q(x.clone()), run_exported([x.clone()]), max_loss_db=8
            )
        else:
            with pytest.raises(Exception):  # noqa: B017, PT011 (each runtime has its own type)
                run_exported([x])
