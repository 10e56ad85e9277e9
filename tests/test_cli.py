import json
import subprocess
import sys

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from tests.exporters.support import build_bert_case, build_residual_case
from tests.support import compute_sqnr_db, needs_onnx
from workbench.bench.models import TensorToTensor
from workbench.bench.peers import PEERS
from workbench.cli.main import main
from workbench.engines.cpu import library

needs_compiled_kernels = pytest.mark.skipif(
    library.OPS is None, reason="needs the compiled kernels"
)


def run_bench_command(tmp_path, *options):
    command = [
        sys.executable,
        "-m",
        "workbench",
        "bench",
        "--seconds=0.01",
        f"--json={tmp_path / 'out.json'}",
    ]
    process = subprocess.run([*command, *options], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    assert process.stdout.count("| workbench ") >= len(results) > 0
    return results


def test_engines_command_marks_one_engine_as_auto(capsys):
    main(["engines"])
    lines = capsys.readouterr().out.splitlines()
    assert sum(line.split()[1] == "auto" for line in lines) == 1


@pytest.mark.slow
@needs_compiled_kernels
def test_bench_times_every_operator_kind(tmp_path):
    results = run_bench_command(tmp_path)
    kinds = {row["case"].split()[0].rstrip(",") for row in results}
    assert kinds == {"linear", "conv", "depthwise", "attention", "add", "mul", "cat", "upsample"}
    assert all({"float32", "workbench"} <= set(row["ms"]) for row in results)


@needs_compiled_kernels
@pytest.mark.hub
def test_bench_reports_higher_model_sqnr_than_torch_ao(tmp_path):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    (row,) = run_bench_command(tmp_path, name, "--shapes", "2x24", "--peers", "torch.ao")
    assert row["sqnr_db"]["workbench"] > row["sqnr_db"]["torch.ao"] + 3


@pytest.mark.slow
@pytest.mark.parametrize(
    "peer", ["torch.ao", pytest.param("onnxruntime", marks=needs_onnx), "openvino"]
)
@pytest.mark.parametrize("build_model", [build_bert_case, build_residual_case])
def test_peer_converts_and_approximates_model(peer, build_model):
    model, batches = build_model()
    if build_model is build_bert_case:
        model, batches = TensorToTensor(model).eval(), [batch["input_ids"] for batch in batches]
    with torch.no_grad():
        assert compute_sqnr_db(model(batches[0]), PEERS[peer](model, batches)(batches[0])) > 10


@pytest.mark.slow
@needs_compiled_kernels
@pytest.mark.extended
def test_bench_runs_unusual_generate_and_tools_modes(tmp_path):
    model_directory = tmp_path / "tiny"
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=99, num_hidden_layers=1, **sizes)).save_pretrained(
        model_directory
    )
    for options, expected_first_case in (
        (["--unusual"], "MLP"),
        (["--generate", str(model_directory)], "prompt"),
        (["--tools", str(model_directory)], "quantize"),
    ):
        results = run_bench_command(tmp_path, *options)
        assert expected_first_case in results[0]["case"]
        assert all(len(row["ms"]) > 1 and min(row["ms"].values()) > 0 for row in results)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--tools"], "need a model"),
        (["--shapes", "8by9"], "such as 8x128"),
        (["--engine", "tpu"], "Unknown engine"),
    ],
)
def test_bench_rejects_invalid_options(capsys, options, message):
    with pytest.raises(SystemExit):
        main(["bench", *options])
    assert message in capsys.readouterr().err
