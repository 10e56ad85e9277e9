"""Other libraries' save and load calls, on quantized models."""

import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import workbench as wb
from tests.support import build_language_model, compute_sqnr_db, save_tokenizer

INPUT_IDS = torch.arange(3, 12)[None]
LOAD_WITHOUT_WORKBENCH = """
import sys, transformers
try:
    transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
except OSError:
    print("rejected", "workbench" in sys.modules)
"""


@pytest.mark.parametrize(
    "load",
    [
        wb.load,
        transformers.AutoModelForCausalLM.from_pretrained,
        lambda directory: transformers.LlamaForCausalLM.from_pretrained(directory),
    ],
    ids=["workbench", "auto class", "model class"],
)
def test_save_pretrained_round_trips(load, tmp_path):
    for _ in range(2):  # the second save replaces the first
        quantized = wb.quantize(build_language_model())
        quantized.save_pretrained(tmp_path)
    assert load(tmp_path)(INPUT_IDS).logits.equal(quantized(INPUT_IDS).logits)


@pytest.mark.slow
def test_loading_fails_without_workbench(tmp_path):
    wb.quantize(build_language_model()).save_pretrained(tmp_path)
    command = [sys.executable, "-c", LOAD_WITHOUT_WORKBENCH, tmp_path]
    assert subprocess.check_output(command, text=True).split() == ["rejected", "False"]


def test_float_checkpoint_is_not_mixed_with_int8(tmp_path):
    model = build_language_model()
    model.save_pretrained(tmp_path)
    with pytest.raises(wb.WorkbenchError, match="would be loaded instead of this model"):
        wb.quantize(model).save_pretrained(tmp_path)
    assert wb.load_model(tmp_path)(INPUT_IDS).logits.equal(model(INPUT_IDS).logits)


@pytest.mark.slow
def test_sentence_transformer_round_trips(tmp_path):
    from sentence_transformers import SentenceTransformer

    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.BertModel(transformers.BertConfig(vocab_size=20, **sizes)).save_pretrained(
        tmp_path / "float"
    )
    save_tokenizer(tmp_path / "float")
    quantized = wb.quantize(SentenceTransformer(str(tmp_path / "float"), device="cpu"))
    quantized.save(str(tmp_path / "int8"))
    loaded = SentenceTransformer(str(tmp_path / "int8"), device="cpu")
    texts = ["rain falls on the town", "the sun shines"]
    assert (loaded.encode(texts) == quantized.encode(texts)).all()


@pytest.mark.parametrize("prepare", ["qat", "smooth"])
def test_wrapped_float_layers_save_as_the_float_model(prepare, tmp_path):
    model = build_language_model()
    wrapped = (
        wb.prepare_qat(model, calibration=[INPUT_IDS])
        if prepare == "qat"
        else wb.smooth(model, [INPUT_IDS], 0.5)
    )
    wrapped.save_pretrained(tmp_path)
    assert compute_sqnr_db(model(INPUT_IDS).logits, wb.load_model(tmp_path)(INPUT_IDS).logits) > 90


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("mixtral", {"num_local_experts": 2, "num_experts_per_tok": 1, "num_key_value_heads": 2}),
        ("mamba2", {"num_heads": 4, "head_dim": 16, "n_groups": 1, "state_size": 4}),
    ],
)
def test_expert_and_state_space_models_round_trip(model_type, changes, tmp_path):
    quantized = wb.quantize(build_language_model(model_type, **changes))
    wb.save(quantized, tmp_path)
    assert wb.load(tmp_path)(INPUT_IDS).logits.equal(quantized(INPUT_IDS).logits)


def test_compressed_tensors_rejects_stacked_experts(tmp_path):
    quantized = wb.quantize(build_language_model("mixtral", num_key_value_heads=2))
    with pytest.raises(wb.WorkbenchError, match="stacks float experts"):
        wb.save(quantized, tmp_path, format="compressed-tensors")
    assert not any(tmp_path.iterdir())


def test_missing_tensor_of_any_name_is_an_error(tmp_path):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.DeiTModel(transformers.DeiTConfig(**sizes)).save_pretrained(tmp_path)
    tensors = {
        key: tensor.clone() for key, tensor in load_file(tmp_path / "model.safetensors").items()
    }
    del tensors["embeddings.distillation_token"]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(wb.WorkbenchError, match="distillation_token' is missing"):
        wb.load_model(tmp_path)


@pytest.mark.slow
def test_timm_checkpoint_preserves_classifier(tmp_path):
    import timm

    model, x = timm.create_model("test_vit", num_classes=7).eval(), torch.randn(1, 3, 160, 160)
    timm.models.save_for_hf(model, tmp_path, safe_serialization=True)
    torch.testing.assert_close(wb.load_model(tmp_path)(x).logits, model(x))
