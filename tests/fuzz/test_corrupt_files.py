"""Every loader on corrupt files. run.py runs any number of additional cases."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import workbench as wb
from tests.fuzz import loaders
from tests.memory import needs_linux, run_python
from tests.support import build_mlp, create_extended_param
from workbench.cli.offloaded_quantization import quantize_checkpoint

PROGRAM = "import sys; from tests.fuzz.run import main; sys.exit(main(0, {}))"


@pytest.mark.slow
@needs_linux
@pytest.mark.parametrize("case_count", [5, create_extended_param(25)])
def test_mutated_files_load_or_raise_within_resource_limits(case_count):
    process = run_python(PROGRAM.format(case_count))
    assert process.returncode == 0, process.stdout + process.stderr[-1500:]
    assert process.stdout.count("'loaded'") + process.stdout.count("'rejected'") > len(
        loaders.LOADERS
    )


@pytest.mark.parametrize("loader", ["ours", "w4a16", "float_model", "float_on_disk"])
@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"vocab_size": 10**9}, "asks for [0-9,]+ values, but the weights are"),
        ({"num_hidden_layers": 5000}, "num_hidden_layers is"),
        ({"num_labels": 2 * 10**6}, "num_labels is not from 0 to"),
    ],
)
def test_oversized_config_is_rejected(tmp_path, loader, setting, message):
    load = loaders.LOADERS[loader](tmp_path)
    path = tmp_path / ("workbench.json" if loader == "ours" else "config.json")
    content = json.loads(path.read_text())
    (content["transformers"]["config"] if loader == "ours" else content).update(setting)
    path.write_text(json.dumps(content))
    with pytest.raises(wb.WorkbenchError, match=message):
        load()


@pytest.mark.parametrize(
    "load", [wb.load_model, lambda directory: quantize_checkpoint(directory, directory / "out")]
)
def test_missing_weight_is_rejected(tmp_path, load):
    loaders.prepare_offloaded_model(tmp_path)
    tensors = {
        name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()
    }
    del tensors["model.layers.0.mlp.up_proj.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(wb.WorkbenchError, match=r"up_proj\.weight' is missing"):
        load(tmp_path)


def test_saved_run_with_infinite_sqnr_is_listed(tmp_path, monkeypatch):
    loaders.prepare_saved_runs(tmp_path)
    path = tmp_path / "a.json"
    path.write_text(path.read_text().replace("30.0", "Infinity"))
    monkeypatch.setenv("WORKBENCH_RUNS", str(tmp_path))
    assert {run.sqnr_db for run in wb.runs().runs} == {30, torch.inf}


def test_small_files_with_extreme_dimensions_are_rejected(tmp_path):
    np.save(tmp_path / "a.npy", np.ones((10**10, 0)))
    with pytest.raises(wb.WorkbenchError, match="empty array"):
        wb.load_data(build_mlp(), tmp_path / "a.npy")
    Image.new("L", (30_000, 1)).save(tmp_path / "a.png")
    (tmp_path / "images").mkdir()
    loaders.prepare_images(tmp_path / "images")
    model = loaders.create_fake_model("pixel_values", tmp_path / "images.source")
    with pytest.raises(wb.WorkbenchError, match="one side is over 200 times the other"):
        wb.load_data(model, tmp_path / "a.png")
