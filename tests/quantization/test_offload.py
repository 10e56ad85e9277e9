import json
import signal
from contextlib import suppress

import numpy as np
import pytest
import torch
import transformers
from filelock import FileLock
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

import workbench as wb
from tests.memory import needs_linux, run_python
from workbench.checkpoints import manifest
from workbench.cli.main import main
from workbench.cli.offloaded_quantization import quantize_checkpoint
from workbench.quantization import calibration, pipeline, sensitivity
from workbench.quantization.offload import journal

TEXT_CONFIG = {
    "vocab_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "hidden_size": 32,
}
MLP_CONFIG = {**TEXT_CONFIG, "intermediate_size": 48}
MODELS = {
    "llama": ("LlamaForCausalLM", {**MLP_CONFIG, "num_key_value_heads": 1}),
    "gpt2": ("GPT2LMHeadModel", {**TEXT_CONFIG, "bos_token_id": 0, "eos_token_id": 0}),
    "opt": ("OPTForCausalLM", {**TEXT_CONFIG, "ffn_dim": 48, "word_embed_proj_dim": 16}),
    "bert": ("BertForSequenceClassification", MLP_CONFIG),
    "pretraining head": ("BertForMaskedLM", MLP_CONFIG),
    "stacked experts": ("MixtralForCausalLM", {**MLP_CONFIG, "num_key_value_heads": 1}),
    "encoder and decoder": ("T5ForConditionalGeneration", {**TEXT_CONFIG, "d_ff": 48, "d_kv": 16}),
    "no repeated blocks": (
        "ResNetForImageClassification",
        {"depths": [1], "hidden_sizes": [16], "embedding_size": 16},
    ),
}


def save_float_checkpoint(path, kind="llama", dtype=torch.bfloat16, **changes):
    name, sizes = MODELS[kind]
    model_class = getattr(transformers, name)
    model = model_class(model_class.config_class(**sizes | changes))
    model.to(dtype).save_pretrained(path, max_shard_size="20KB" if not changes else "5GB")
    return path


def create_batches(model, batch_count=3, seed=0):
    generator = torch.Generator().manual_seed(seed)
    if model.main_input_name == "pixel_values":
        return list(torch.randn(batch_count, 2, 3, 16, 16, generator=generator))
    mask = (torch.arange(12) < torch.tensor([[12], [7]])).long()
    extra_key = "decoder_input_ids" if model.config.is_encoder_decoder else "input_ids"
    return [
        {"input_ids": ids, extra_key: ids, "attention_mask": mask}
        for ids in torch.randint(2, 96, (batch_count, 2, 12), generator=generator)
    ]


def quantize_in_memory(source, directory, qconfig, create_calibration=create_batches):
    torch.manual_seed(0)  # for weights that the checkpoint lacks
    model = wb.load_model(source)
    wb.save(wb.quantize(model, qconfig, calibration=create_calibration(model)), directory)
    return directory


def assert_checkpoints_equal(directory, expected_directory):
    manifests = [manifest.read_manifest(path) for path in (directory, expected_directory)]
    names = [contents.pop("weights")["file"] for contents in manifests]
    assert manifests[0] == manifests[1]
    actual = load_file(directory / names[0])
    expected = load_file(expected_directory / names[1])
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert {path.name for path in directory.iterdir()} == {manifest.MANIFEST_NAME, names[0]}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    torch.manual_seed(0)
    return save_float_checkpoint(tmp_path_factory.mktemp("llama"))


@pytest.mark.slow
@pytest.mark.parametrize("kind", MODELS)
def test_offloaded_result_equals_in_memory_result(tmp_path, kind):
    source = save_float_checkpoint(tmp_path / "float", kind)
    quantize_checkpoint(source, tmp_path / "out", "auto", create_batches)
    assert_checkpoints_equal(
        tmp_path / "out", quantize_in_memory(source, tmp_path / "expected", "auto")
    )
    assert any(layer.engine for layer in wb.summary(wb.load(tmp_path / "out")).layers)


@pytest.mark.parametrize("qconfig", ["dynamic", "static", "smoothquant", "int4"])
def test_offloaded_preset_equals_in_memory_preset(tmp_path, llama, qconfig):
    quantize_checkpoint(llama, tmp_path / "out", qconfig, create_batches)
    assert_checkpoints_equal(
        tmp_path / "out", quantize_in_memory(llama, tmp_path / "expected", qconfig)
    )


@pytest.mark.filterwarnings("ignore:.*old format")
@pytest.mark.parametrize("is_zipped", [True, False])
def test_pickled_checkpoint_equals_in_memory_result(tmp_path, is_zipped):
    source = save_float_checkpoint(tmp_path / "float", "opt", torch.float16, ffn_dim=64)
    state = wb.load_model(source).half().state_dict()
    (source / "model.safetensors").unlink()
    torch.save(state, source / "pytorch_model.bin", _use_new_zipfile_serialization=is_zipped)
    quantize_checkpoint(source, tmp_path / "out", "auto", create_batches)
    assert_checkpoints_equal(
        tmp_path / "out", quantize_in_memory(source, tmp_path / "expected", "auto")
    )


class JobInterrupt(BaseException):
    pass


def run_with_entry_limit(max_entry_count, *job):
    """Return whether `job` completes. Interrupt it before it exceeds `max_entry_count` writes."""
    original = journal.Journal.__setitem__
    remaining_writes = iter(range(max_entry_count))

    def write_entry(*arguments):
        if next(remaining_writes, None) is None:
            raise JobInterrupt
        original(*arguments)

    with pytest.MonkeyPatch.context() as patch, suppress(JobInterrupt):
        patch.setattr(journal.Journal, "__setitem__", write_entry)
        quantize_checkpoint(*job, create_batches)
        return True
    return False


def record_calls(patch, owner, name):
    original, calls = getattr(owner, name), []
    patch.setattr(owner, name, lambda *arguments: calls.append(1) or original(*arguments))
    return calls


@pytest.mark.parametrize(
    ("kind", "qconfig"),
    [
        ("gpt2", wb.QConfig.preset("auto", min_sqnr_db=46)),
        ("no repeated blocks", wb.QConfig.preset("x86")),
    ],
)
def test_resuming_repeats_only_the_interrupted_step(tmp_path, monkeypatch, kind, qconfig):
    source = save_float_checkpoint(tmp_path / "float", kind, num_hidden_layers=1)
    steps = [
        (calibration, "run_model"),
        (pipeline, "round_group"),
        (sensitivity.ErrorEvaluator, "measure_relative_noise"),
    ]
    calls = [record_calls(monkeypatch, *step) for step in steps]
    quantize_in_memory(source, tmp_path / "expected", qconfig)
    required_call_count, interrupt_count = sum(map(len, calls)), 0
    assert bool(calls[2]) == (kind == "gpt2")
    while not run_with_entry_limit(1, source, tmp_path / "out", qconfig):
        interrupt_count += 1
        assert interrupt_count < required_call_count
    assert interrupt_count > 5
    assert sum(map(len, calls)) - required_call_count <= required_call_count + interrupt_count
    assert_checkpoints_equal(tmp_path / "out", tmp_path / "expected")


def test_resuming_preserves_reservoir_sample(tmp_path, monkeypatch, llama):
    monkeypatch.setattr("workbench.quantization.observers._get_capacity", lambda _: 16)
    assert not run_with_entry_limit(2, llama, tmp_path / "out", "auto")
    quantize_checkpoint(llama, tmp_path / "out", "auto", create_batches)
    assert_checkpoints_equal(
        tmp_path / "out", quantize_in_memory(llama, tmp_path / "expected", "auto")
    )


@pytest.mark.parametrize("changed", ["qconfig", "data", "weights", "config"])
def test_changed_job_ignores_existing_journal(tmp_path, changed):
    source = save_float_checkpoint(tmp_path / "float", num_hidden_layers=1)
    assert not run_with_entry_limit(6, source, tmp_path / "out", "smoothquant")
    if changed == "weights":
        save_float_checkpoint(source, num_hidden_layers=1)
    if changed == "config":
        config = json.loads((source / "config.json").read_text())
        (source / "config.json").write_text(json.dumps(config | {"hidden_act": "relu"}))
    qconfig = "static" if changed == "qconfig" else "smoothquant"
    job = qconfig, lambda model: create_batches(model, seed=int(changed == "data"))
    quantize_checkpoint(source, tmp_path / "out", *job)
    assert_checkpoints_equal(
        tmp_path / "out", quantize_in_memory(source, tmp_path / "expected", *job)
    )


def save_token_ids(path, row_count=16, token_count=12):
    np.savez(path, input_ids=np.random.default_rng(0).integers(96, size=(row_count, token_count)))
    return path


KILL_DURING_SAVE_SCRIPT = """
import os, signal, sys
from workbench.checkpoints import manifest
from workbench.cli.main import main

manifest.flush_to_disk = lambda path: os.kill(os.getpid(), signal.SIGKILL)
main(sys.argv[1:])
"""


@pytest.mark.slow
def test_killed_run_preserves_previous_checkpoint_and_resumes(tmp_path, monkeypatch, capsys, llama):
    data, output_directory = save_token_ids(tmp_path / "ids.npz"), tmp_path / "out"
    main(["quantize", str(llama), str(output_directory), "--qconfig", "weight-only"])
    command = ["quantize", str(llama), str(output_directory), "--calibration", str(data)]
    assert run_python(KILL_DURING_SAVE_SCRIPT, *command).returncode == -signal.SIGKILL
    assert wb.summary(wb.load(output_directory)).qconfig.activations == "float"

    expected = quantize_in_memory(
        llama, tmp_path / "all", "auto", lambda model: wb.load_data(model, data)
    )
    batch_calls = record_calls(monkeypatch, calibration, "run_model")
    rounding_calls = record_calls(monkeypatch, pipeline, "round_group")
    main(command)
    assert not batch_calls + rounding_calls
    assert_checkpoints_equal(output_directory, expected)
    assert "lm_head stays in float: a language model's output head" in capsys.readouterr().out


PEAK_MEMORY_SCRIPT = """
import sys
import workbench as wb
from workbench.cli.main import main
from tests.memory import measure_peak_growth

small, large, output, data = sys.argv[1:]
def run_quantize(source):
    main(["quantize", source, output, "--qconfig", "smoothquant", "--calibration", data])

run_quantize(small)  # excludes imports from the measurement
wb.load(output)
quantize_peak = measure_peak_growth(lambda: run_quantize(large))
print(quantize_peak, measure_peak_growth(lambda: wb.load(output)))
"""


@pytest.mark.slow
@needs_linux
def test_peak_memory_is_below_half_the_float_size(tmp_path, llama):
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 16}
    large = save_float_checkpoint(tmp_path / "float", **sizes, num_key_value_heads=2)
    float_size = 2 * (large / "model.safetensors").stat().st_size
    data = save_token_ids(tmp_path / "ids.npz", row_count=4)
    process = run_python(PEAK_MEMORY_SCRIPT, llama, large, tmp_path / "out", data)
    assert process.returncode == 0, process.stderr
    quantize_peak, load_peak = map(int, process.stdout.splitlines()[-1].split())
    assert quantize_peak < float_size / 4  # so not even the int8 model is held
    assert load_peak < float_size / 2


def test_cli_accepts_act_scales_and_qconfig_files(tmp_path, llama):
    layers = dict(wb.load_model(llama).named_modules())
    linears = {
        name: module for name, module in layers.items() if isinstance(module, torch.nn.Linear)
    }
    scales = tmp_path / "llama.pt"
    torch.save({name: torch.rand(module.in_features) for name, module in linears.items()}, scales)
    config = wb.QConfig(alpha=0.85, activations="static")
    (tmp_path / "q.json").write_text(config.to_json())
    options = ["--qconfig", tmp_path / "q.json", "--calibration", scales, "--target", "neon"]
    main(["quantize", *map(str, [llama, tmp_path / "out", *options])])
    expected = quantize_in_memory(
        llama, tmp_path / "all", config.replace(target="neon"), lambda _: scales
    )
    assert_checkpoints_equal(tmp_path / "out", expected)


@pytest.mark.hub
def test_cli_accepts_hub_name_and_text_calibration(tmp_path):
    name, texts = "sentence-transformers/all-MiniLM-L6-v2", tmp_path / "texts.txt"
    texts.write_text("A cat sleeps on the stairs.\nThe train to the coast was late again.\n")
    options = ["--qconfig", "static", "--calibration", str(texts)]
    main(["quantize", name, str(tmp_path / "out"), *options])
    model, loaded = wb.load_model(name), wb.load(tmp_path / "out")
    expected = wb.quantize(model, "static", calibration=(batches := wb.load_data(model, texts)))
    assert loaded.name_or_path == name
    torch.testing.assert_close(loaded(**batches[0])[0], expected(**batches[0])[0], rtol=0, atol=0.5)


def capture_cli_error(capsys, *arguments):
    with pytest.raises(SystemExit):
        main(["quantize", *map(str, arguments)])
    return capsys.readouterr().err


def test_cli_error_identifies_invalid_input(tmp_path, capsys, llama):
    output_directory = tmp_path / "out"
    assert "needs calibration data" in capture_cli_error(
        capsys, llama, output_directory, "--qconfig", "static"
    )
    assert not any(output_directory.iterdir())
    assert "Unknown qconfig" in capture_cli_error(
        capsys, llama, output_directory, "--qconfig", "int3"
    )
    assert "Check the path" in capture_cli_error(
        capsys, llama, output_directory, "--calibration", tmp_path / "no.txt"
    )
    assert "Could not load" in capture_cli_error(capsys, tmp_path, output_directory)
    with FileLock(output_directory / journal.JOURNAL_DIRECTORY_NAME / "lock"):
        assert "Another run" in capture_cli_error(capsys, llama, output_directory)
    main(["quantize", str(llama), str(output_directory)])
    assert "quantized already" in capture_cli_error(capsys, output_directory, tmp_path / "again")
    assert "Cannot write to" in capture_cli_error(
        capsys, llama, output_directory / manifest.MANIFEST_NAME
    )

    source = save_float_checkpoint(tmp_path / "float", num_hidden_layers=1)
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | {"intermediate_size": 64}))
    assert "do not fit its config.json" in capture_cli_error(capsys, source, output_directory)
    weights = source / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    assert "truncated or damaged" in capture_cli_error(capsys, source, output_directory)


@settings(max_examples=20)
@given(
    st.lists(
        st.tuples(
            st.sampled_from([torch.int8, torch.bool, torch.bfloat16, torch.float32, torch.int64]),
            st.lists(st.integers(0, 3), max_size=3),
        ),
        max_size=5,
    )
)
def test_safetensors_reads_streamed_file(tmp_path_factory, tensor_specs):
    tensors = {
        f'"é{index}': (torch.rand(*shape, 2) * 9).to(dtype)[..., 1]
        for index, (dtype, shape) in enumerate(tensor_specs)
    }
    manifest.save_file(tensors, path := tmp_path_factory.mktemp("saved") / "weights")
    torch.testing.assert_close(load_file(path), tensors, rtol=0, atol=0)
    torch.testing.assert_close(dict(manifest.TensorFile(path)), tensors, rtol=0, atol=0)
