"""wb.save and wb.load in the native format."""

import json
import os

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn

import workbench as wb
from tests.support import ROOT, build_mlp, compute_sqnr_db
from tests.zoo import AllLayersModel, create_batch
from workbench.checkpoints import manifest
from workbench.quantization.qconfig import PRESETS

INPUTS = torch.linspace(-1, 1, 64).view(2, 32)


@pytest.fixture
def saved_directory(tmp_path):
    wb.save(wb.quantize(build_mlp()), tmp_path)
    return tmp_path


def edit_manifest(path, edit_content):
    manifest = json.loads((path / "workbench.json").read_text())
    edit_content(manifest)
    (path / "workbench.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("preset", PRESETS)
def test_round_trip_preserves_outputs_and_ties(tmp_path, preset, dtype):
    inputs, skeleton = create_batch(dtype=dtype), AllLayersModel()
    quantized, original_weight = (
        wb.quantize(AllLayersModel().to(dtype), preset, calibration=[inputs]),
        skeleton.out.weight.clone(),
    )
    wb.save(quantized, tmp_path)
    loaded = wb.load(tmp_path, skeleton)
    assert loaded(*inputs).equal(quantized(*inputs))
    assert wb.summary(loaded) == wb.summary(quantized)
    assert loaded.words.packed is loaded.same_words.packed
    assert skeleton.out.weight.equal(original_weight)


def test_checkpoint_loads_on_every_engine(tmp_path, engine):
    quantized = wb.quantize(build_mlp())
    wb.save(quantized, tmp_path)
    assert wb.load(tmp_path, build_mlp().to("meta"), engine=engine.name)(INPUTS).equal(
        quantized(INPUTS)
    )


def test_four_bit_weights_take_half_a_byte(tmp_path):
    wb.save(wb.quantize(nn.Linear(255, 255), "int4"), tmp_path)
    assert load_file(next(tmp_path.glob("*.safetensors")))["weight"].nbytes == 255 * 255 // 2 + 1


def build_tiny_llama():
    config = transformers.LlamaConfig(
        vocab_size=64,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        tie_word_embeddings=True,
    )
    return transformers.LlamaForCausalLM(config).eval()


def test_transformers_model_loads_without_skeleton(tmp_path):
    model, input_ids = build_tiny_llama(), torch.randint(3, 64, (1, 5))
    model.generation_config.max_new_tokens = 4
    quantized = wb.quantize(model, calibration=[input_ids])
    wb.save(quantized, tmp_path)
    loaded = wb.load(tmp_path)
    assert loaded(input_ids).logits.equal(quantized(input_ids).logits)
    assert loaded.generate(input_ids).equal(quantized.generate(input_ids))
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight


def test_load_executes_no_code_named_in_manifest(tmp_path):
    wb.save(wb.quantize(build_tiny_llama()), tmp_path)
    remote_settings = {
        "attn_implementation": "not-built-in",
        "_attn_implementation_internal": "not-built-in",
    }
    edit_manifest(
        tmp_path, lambda content: content["transformers"]["config"].update(remote_settings)
    )
    edit_manifest(
        tmp_path, lambda content: content["transformers"].update(attention="not-built-in")
    )
    assert wb.load(tmp_path).config._attn_implementation == "sdpa"
    edit_manifest(tmp_path, lambda content: content["transformers"].update({"class": "pipeline"}))
    with pytest.raises(wb.WorkbenchError, match="no model class 'pipeline'"):
        wb.load(tmp_path)


@pytest.mark.parametrize("pattern", ["*.json", "*.safetensors"])
@pytest.mark.parametrize("size_fraction", [0, 0.5, 0.99])
def test_load_rejects_truncated_file(saved_directory, pattern, size_fraction):
    path = next(saved_directory.glob(pattern))
    os.truncate(path, int(path.stat().st_size * size_fraction))
    with pytest.raises(wb.WorkbenchError, match=f"{path.name} is truncated or damaged"):
        wb.load(saved_directory, build_mlp())


@pytest.mark.parametrize(
    ("edit_content", "message"),
    [
        (lambda content: content.update(version=2), r"version 2, which is newer.*Upgrade"),
        (lambda content: content.update(format="other"), "another program's"),
        (lambda content: content.pop("int8"), r"damaged \(no 'int8'\)"),
        (
            lambda content: content["weights"].update(file="../other.safetensors"),
            "file is not weights-",
        ),
        (
            lambda content: content["weights"].update(file=f"weights-{'0' * 16}.safetensors"),
            "is missing",
        ),
        (lambda content: content["int8"]["0"]["scheme"].update(group_size=-5), "damaged"),
        (
            lambda content: content["int8"]["0"]["scheme"].update(input_mode="static"),
            "input_scale is missing",
        ),
    ],
)
def test_load_rejects_invalid_manifest(saved_directory, edit_content, message):
    edit_manifest(saved_directory, edit_content)
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.load(saved_directory, build_mlp())


@pytest.mark.parametrize(
    ("skeleton", "message"),
    [
        (None, "Pass a float one"),
        (build_mlp(16), r"does not match.*'0' has inputs=16, and was saved with 32"),
        (build_mlp()[:2], r"does not match.*no float linear layer named '2'"),
        (nn.Sequential(*build_mlp(), nn.LayerNorm(8)), r"does not match.*'3.weight' was not saved"),
    ],
)
def test_load_rejects_mismatched_skeleton(saved_directory, skeleton, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.load(saved_directory, skeleton)


def test_load_rejects_missing_directory(tmp_path):
    with pytest.raises(wb.WorkbenchError, match=r"Cannot read.*wb\.save"):
        wb.load(tmp_path / "absent")


@pytest.mark.parametrize("failure", [OSError("disk full"), KeyboardInterrupt()])
@pytest.mark.parametrize("function_name", ["save_file", "flush_to_disk"])
def test_failed_save_preserves_previous_checkpoint(
    saved_directory, monkeypatch, failure, function_name
):
    expected, expected_paths = (
        wb.load(saved_directory, build_mlp())(INPUTS),
        sorted(saved_directory.iterdir()),
    )
    original = getattr(manifest, function_name)

    def call_then_raise(*args):
        original(*args)
        raise failure

    monkeypatch.setattr(manifest, function_name, call_then_raise)
    with pytest.raises((wb.WorkbenchError, KeyboardInterrupt)):
        wb.save(wb.quantize(build_mlp()), saved_directory)
    assert sorted(saved_directory.iterdir()) == expected_paths
    assert wb.load(saved_directory, build_mlp())(INPUTS).equal(expected)


def test_second_save_preserves_unrelated_files(saved_directory):
    (saved_directory / "model.safetensors").write_text("the user's")
    wb.save(quantized := wb.quantize(build_mlp()), saved_directory)
    assert len(list(saved_directory.iterdir())) == 3
    assert (saved_directory / "model.safetensors").read_text() == "the user's"
    assert wb.load(saved_directory, build_mlp())(INPUTS).equal(quantized(INPUTS))


def test_format_version_1_checkpoint_loads(engine):
    """Never regenerate these fixtures: every later release must read them unchanged."""
    path = ROOT / "tests/checkpoints/version-1"
    example = load_file(path / "example.safetensors")
    quantized = wb.load(path, AllLayersModel(), engine=engine.name)
    assert compute_sqnr_db(example["output"], quantized(example["ids"], example["image"])) > 50
    summary = wb.summary(quantized)
    assert summary.groups == (("attention.q_proj", "attention.k_proj", "attention.v_proj"),)
    assert {layer.precision for layer in summary.layers} == {
        "W8A8 static",
        "W8A8 dynamic",
        "int8 weights",
        "int4 weights",
        "float",
    }
