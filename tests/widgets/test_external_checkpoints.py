"""Loading other programs' int8 checkpoints in the widget."""

import shutil

import pytest
import torch
from safetensors.torch import save_file

import workbench as wb
from tests.support import ROOT, get_int8_layers, get_shared_path
from workbench.loading.sources import AccessPolicy

pytestmark = pytest.mark.slow

COMPRESSED_CHECKPOINT = ROOT / "tests/checkpoints/llm-compressor/w8a8-dynamic"


def load_workbench(name, **options):
    bench = wb.Workbench(name, **options)
    bench.wait(600)
    return bench


def assert_model_evaluated(bench, expected_layer_count):
    assert "workbench-error" not in bench.worker.message.value
    assert len(get_int8_layers(bench.quantized)) == expected_layer_count
    assert bench.results["Error"].kl < 0.01
    assert {"Ranges", "Layers", "Benchmark", "Time", "Diagnosis"} <= bench.results.keys()


def test_smoothquant_checkpoint_without_tokenizer_loads_and_is_reproducible():
    bench = load_workbench(get_shared_path("opt-smoothquant-tiny") / "config.json")
    assert_model_evaluated(bench, 12)
    exec(wb.runs().runs[0].code.partition("print(")[0], namespace := {})
    input_ids = namespace["inputs"][0]["input_ids"]
    assert namespace["q"](input_ids).logits.equal(bench.quantized(input_ids).logits)


def test_compressed_tensors_checkpoint_loads_under_access_policy():
    assert_model_evaluated(
        load_workbench(
            COMPRESSED_CHECKPOINT.name, access=AccessPolicy(COMPRESSED_CHECKPOINT.parent)
        ),
        7,
    )


@pytest.mark.parametrize("has_unrelated_safetensors", [False, True])
def test_access_policy_rejects_pickle_without_loading_it(
    has_unrelated_safetensors, tmp_path, monkeypatch
):
    directory = tmp_path / "files/opt"
    directory.mkdir(parents=True)
    for file in get_shared_path("opt-smoothquant-tiny").iterdir():
        shutil.copyfile(file, directory / file.name)
    if has_unrelated_safetensors:
        save_file({"unused": torch.ones(1)}, directory / "other.safetensors")
    calls = []
    monkeypatch.setattr(torch, "load", lambda *args, **_: calls.append(args))
    bench = load_workbench("opt", access=AccessPolicy(directory.parent))
    assert "pickle" in bench.worker.message.value
    assert (bench.results, calls) == ({}, [])
