"""The compressed-tensors format, against llm-compressor's output and transformers' loader."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import workbench as wb
from tests.support import compute_sqnr_db, get_int8_layers, record_op_names
from workbench.core import files

FIXTURE_DIRECTORY = Path(__file__).parent / "llm-compressor"
INPUT_IDS = torch.randint(32, (3, 20), generator=torch.Generator().manual_seed(0))
DOWN_PROJ = "model.layers.0.mlp.down_proj"
SIZES = {
    "vocab_size": 32,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.1,
}
SAVE_OPTIONS = {"format": "compressed-tensors"}


def compute_logits(model):
    with torch.no_grad():
        return model(INPUT_IDS).logits


def load_with_transformers(directory):
    return transformers.AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)


def build_tiny_model(model_type="llama", **changes):
    if model_type in ("llama", "gemma"):
        changes = {"num_key_value_heads": 2, "head_dim": 8, "tie_word_embeddings": True, **changes}
    config = transformers.AutoConfig.for_model(model_type, **SIZES, **changes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, weight in model.named_parameters():
        if "norm" in name.lower():
            weight.data += torch.randn_like(weight).pow(3) * 0.2
    return model


def write_edited_checkpoint(
    name, directory, edit_tensors=lambda _: None, edit_settings=lambda _: None
):
    state = load_file(FIXTURE_DIRECTORY / name / "model.safetensors")
    config = json.loads((FIXTURE_DIRECTORY / name / "config.json").read_text())
    edit_tensors(state)
    edit_settings(config["quantization_config"])
    save_file(state, directory / "model.safetensors")
    (directory / "config.json").write_text(json.dumps(config))
    return directory


@pytest.mark.parametrize(
    ("name", "precision", "min_sqnr_db"),
    [
        # The scale is absmax / 127.5 in transformers, and absmax / 127 here and in vLLM.
        ("w8a8-dynamic", "W8A8 dynamic", 30),
        ("w8a8-static", "W8A8 static", 60),
        ("w8a16", "int8 weights", 100),
        ("w4a16", "int4 weights", 100),
    ],
)
def test_llm_compressor_checkpoint_matches_transformers(name, precision, min_sqnr_db, tmp_path):
    model = wb.load(FIXTURE_DIRECTORY / name)
    assert (
        compute_sqnr_db(
            compute_logits(load_with_transformers(FIXTURE_DIRECTORY / name)), compute_logits(model)
        )
        > min_sqnr_db
    )
    assert record_op_names(lambda: model(INPUT_IDS)).count("workbench::linear") == 7
    summary = wb.summary(model)
    assert [layer.precision for layer in summary.layers] == ["float", *[precision] * 7, "float"]
    assert model.lm_head.weight is model.model.embed_tokens.weight
    wb.save(model, tmp_path / "native")
    wb.save(wb.load(tmp_path / "native"), tmp_path / "compressed", **SAVE_OPTIONS)
    assert compute_logits(wb.load(tmp_path / "compressed")).equal(compute_logits(model))


def test_logits_are_identical_on_every_engine(engine):
    directory = FIXTURE_DIRECTORY / "w8a8-static"
    assert compute_logits(wb.load(directory, engine=engine.name)).equal(
        compute_logits(wb.load(directory))
    )


def test_weight_g_idx_assigns_columns_to_groups(tmp_path):
    """compressed-tensors no longer reads weight_g_idx, so compute the expected weight directly."""
    group_indices = (torch.randperm(48) // 16).int()

    def add_group_indices(tensors):
        tensors[f"{DOWN_PROJ}.weight_g_idx"] = group_indices
        tensors["model.layers.0.mlp.up_proj.weight_g_idx"] = torch.full((32,), -1).int()

    def order_by_group(settings):
        settings["config_groups"]["group_0"]["weights"]["actorder"] = "group"

    model = wb.load(write_edited_checkpoint("w4a16", tmp_path, add_group_indices, order_by_group))
    saved = load_file(tmp_path / "model.safetensors")
    quantized_weight = unpack_from_int32(saved[f"{DOWN_PROJ}.weight_packed"], 4, (32, 48))
    zero_point = unpack_from_int32(saved[f"{DOWN_PROJ}.weight_zero_point"], 4, (32, 3), 0)
    weight = (quantized_weight - zero_point[:, group_indices]) * saved[
        f"{DOWN_PROJ}.weight_scale"
    ].float()[:, group_indices]
    float_model = wb.load_dequantized(tmp_path)
    assert float_model.get_submodule(DOWN_PROJ).weight.equal(weight)
    assert compute_sqnr_db(compute_logits(float_model), compute_logits(model)) > 100
    assert "order of its weight groups" in wb.summary(model).layers[-2].note
    wb.save(model, tmp_path / "native")
    assert compute_logits(wb.load(tmp_path / "native")).equal(compute_logits(model))
    with pytest.raises(wb.WorkbenchError, match=f"cannot hold the reordered module '{DOWN_PROJ}'"):
        wb.save(model, tmp_path / "compressed", **SAVE_OPTIONS)


def test_int32_packing_is_offset_binary():
    quantized_weight = torch.arange(-8, 0, dtype=torch.int8)[None]
    assert pack_to_int32(quantized_weight, 4).item() == 0x76543210


UNSMOOTHED_OVERRIDES = {"*.o_proj": {"alpha": None}, "*.down_proj": {"alpha": None}}


@pytest.mark.parametrize(
    ("qconfig", "min_sqnr_db"),
    [
        (wb.QConfig.preset("dynamic"), 35),
        (wb.QConfig.preset("static", activation_symmetric=True), 35),
        (wb.QConfig.preset("int4", group_size=16), 100),
        (wb.QConfig.preset("weight-only", overrides={"lm_head": "weight-only"}), 100),
        (wb.QConfig(alpha=0.5, overrides=UNSMOOTHED_OVERRIDES), 35),
        (wb.QConfig(overrides={"*.0.mlp": "float", "*.1.mlp": "weight-only"}), 35),
    ],
    ids=["dynamic", "static", "int4", "int8 head", "smoothed", "mixed"],
)
def test_saved_checkpoint_loads_in_transformers(qconfig, min_sqnr_db, tmp_path):
    quantized = wb.quantize(build_tiny_model(), qconfig, calibration=[INPUT_IDS])
    expected = compute_logits(quantized)
    wb.save(quantized, tmp_path, **SAVE_OPTIONS)
    assert compute_logits(quantized).equal(expected)
    assert not hasattr(quantized.config, "quantization_config")
    assert compute_sqnr_db(expected, compute_logits(load_with_transformers(tmp_path))) > min_sqnr_db
    assert compute_sqnr_db(expected, compute_logits(wb.load(tmp_path))) > 45


@settings(max_examples=12)
@given(
    activations=st.sampled_from(["dynamic", "static", "float"]),
    granularity=st.sampled_from(["token", "tensor"]),
    symmetric=st.tuples(st.booleans(), st.booleans()),
    bits=st.sampled_from([3, 4, 7, 8]),
)
def test_round_trip_is_bit_exact(tmp_path, activations, granularity, symmetric, bits):
    qconfig = wb.QConfig(
        activations=activations,
        activation_granularity=granularity,
        activation_symmetric=symmetric[0],
        weight_symmetric=symmetric[1],
        weight_bits=bits,
    )
    quantized = wb.quantize(build_tiny_model(attention_bias=True), qconfig, calibration=[INPUT_IDS])
    wb.save(quantized, tmp_path, **SAVE_OPTIONS)
    assert compute_logits(wb.load(tmp_path)).equal(compute_logits(quantized))


@pytest.mark.parametrize(
    ("model_type", "changes", "folded_names"),
    [
        ("llama", {}, ["q_proj", "up_proj"]),
        ("gemma", {}, ["q_proj", "up_proj"]),  # 1 + weight
        ("gpt_neox", {}, ["query_key_value", "dense_h_to_4h"]),  # and renamed modules
        ("bert", {"is_decoder": True}, []),  # each norm also feeds a residual
    ],
)
def test_smoothing_folds_into_norms_with_suggested_overrides(
    model_type, changes, folded_names, tmp_path
):
    model, qconfig = build_tiny_model(model_type, **changes), wb.QConfig(alpha=0.5)
    with pytest.raises(wb.WorkbenchError, match="cannot hold the smoothing") as error_info:
        wb.save(
            wb.quantize(model, qconfig, calibration=[INPUT_IDS]), tmp_path / "out", **SAVE_OPTIONS
        )
    assert not (tmp_path / "out").exists()
    suggested_overrides = str(error_info.value).partition("with_overrides(")[2].rpartition(")")[0]
    qconfig = qconfig.with_overrides(
        json.loads(suggested_overrides.replace("'", '"').replace("None", "null"))
    )
    quantized = wb.quantize(model, qconfig, calibration=[INPUT_IDS])
    smoothed = {
        layer.name.rpartition(".")[2] for layer in wb.summary(quantized).layers if layer.alpha
    }
    assert smoothed >= set(folded_names)
    wb.save(quantized, tmp_path, **SAVE_OPTIONS)
    assert compute_sqnr_db(compute_logits(quantized), compute_logits(wb.load(tmp_path))) > 45
    assert (
        compute_sqnr_db(compute_logits(quantized), compute_logits(load_with_transformers(tmp_path)))
        > 35
    )


@pytest.mark.parametrize(
    ("build_model", "qconfig", "message"),
    [
        (build_tiny_model, wb.QConfig(activation_bits=7), "7-bit activations of 'model.layers.0"),
        (build_tiny_model, "int4", "groups of 64 in the 32 inputs"),
        (lambda: build_tiny_model("gpt2"), "dynamic", "c_attn', since it quantizes only nn.Linear"),
        (lambda: torch.nn.Sequential(torch.nn.Linear(4, 4)), "dynamic", "a Sequential"),
    ],
)
def test_save_rejects_unrepresentable_model(build_model, qconfig, message, tmp_path):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.save(wb.quantize(build_model(), qconfig), tmp_path, **SAVE_OPTIONS)
    assert not list(tmp_path.iterdir())


def test_save_preserves_existing_model(tmp_path, monkeypatch):
    model = build_tiny_model()
    quantized = wb.quantize(model, "dynamic")
    model.save_pretrained(tmp_path / "float")
    wb.save(quantized, tmp_path / "native")
    for name in ("float", "native"):
        with pytest.raises(wb.WorkbenchError, match="holds another model"):
            wb.save(quantized, tmp_path / name, **SAVE_OPTIONS)
    with pytest.raises(wb.WorkbenchError, match=r"holds a float model.*wb\.load_model"):
        wb.load(tmp_path / "float")
    with pytest.raises(wb.WorkbenchError, match="Unknown format 'gguf'"):
        wb.save(quantized, tmp_path, format="gguf")

    def raise_disk_full(_):
        raise OSError("No space left on device")

    wb.save(quantized, directory := tmp_path / "compressed", **SAVE_OPTIONS)
    expected_paths = sorted(directory.iterdir())
    monkeypatch.setattr(files, "flush_to_disk", raise_disk_full)
    with pytest.raises(wb.WorkbenchError, match="No space left"):
        wb.save(wb.quantize(model, "weight-only"), directory, **SAVE_OPTIONS)
    assert sorted(directory.iterdir()) == expected_paths
    assert compute_logits(wb.load(directory)).equal(compute_logits(quantized))


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("quant_method", "gptq", "the quant_method 'gptq'"),
        ("kv_cache_scheme", {"num_bits": 8}, "a kv_cache_scheme"),
        ("sparsity_config", {"format": "sparse-24-bitmask"}, "a sparsity_config"),
        ("transform_config", {"config_groups": {}}, "a transform_config"),
        ("quantization_status", "calibration", "the quantization_status 'calibration'"),
        ("config_groups", None, "quantization_config .* cannot be read"),
        ("group.format", "marlin-24", "the format 'marlin-24'"),
        ("group.targets", ["re:("], "cannot be read"),
        ("group.targets", ["Embedding"], "no config group targets"),
        ("group.input_activations", {"strategy": "token", "dynamic": True}, "groups of weights"),
        ("group.output_activations", {}, "output_activations"),
        ("group.weights.type", "float", "4-bit float weights"),
        ("group.weights.group_size", 8, "a group_size of 8"),
        ("group.weights.group_size", 32, r"q_proj.weight_scale' has the shape \[32, 2\]"),
        ("group.weights.group_size", 64, "groups of 64 in the 32 inputs"),
        ("group.weights.surprise", 1, "surprise"),
    ],
)
def test_error_names_unsupported_scheme(path, value, message, tmp_path):
    def edit_settings(node):
        *parents, key = path.replace("group.", "config_groups.group_0.").split(".")
        for parent in parents:
            node = node[parent]
        node[key] = value

    with pytest.raises(wb.WorkbenchError, match=message):
        wb.load(write_edited_checkpoint("w4a16", tmp_path, edit_settings=edit_settings))


@pytest.mark.parametrize(
    ("name", "key", "value", "message"),
    [
        ("w4a16", "weight_packed", None, "is missing"),
        ("w4a16", "weight_zero_point", None, "is missing"),
        ("w4a16", "weight_shape", torch.tensor([32, 64]), r"is \[32, 64\], but"),
        ("w4a16", "weight_scale", torch.ones(32, 2), r"has the shape \[32, 2\], not \[32, 3\]"),
        ("w4a16", "weight_g_idx", torch.zeros(48).int(), "does not put 16 columns in each"),
        ("w8a8-dynamic", "weight_scale", None, "is missing"),
        ("w8a8-dynamic", "weight", torch.ones(32, 48), "is torch.float32"),
        ("w8a8-dynamic", "weight_zero_point", torch.ones(32, 1).char(), "is not zero"),
        ("w8a8-static", "input_scale", None, "is missing"),
        ("w8a8-static", "input_scale", torch.tensor([torch.inf]), "holds NaN or infinity"),
    ],
)
def test_error_names_invalid_tensor(name, key, value, message, tmp_path):
    def edit_tensors(tensors):
        tensors.pop(f"{DOWN_PROJ}.{key}", None)
        tensors |= {} if value is None else {f"{DOWN_PROJ}.{key}": value}

    with pytest.raises(wb.WorkbenchError, match=f"'{DOWN_PROJ}.{key}' {message}"):
        wb.load(write_edited_checkpoint(name, tmp_path, edit_tensors))


def test_loaded_model_is_unaffected_by_overwritten_file(tmp_path):
    shutil.copytree(FIXTURE_DIRECTORY / "w8a16", tmp_path, dirs_exist_ok=True)
    model = wb.load(tmp_path)
    expected = compute_logits(model)
    with (tmp_path / "model.safetensors").open("r+b") as file:
        file.write(bytes(10_000))
    assert compute_logits(model).equal(expected)
    assert len(get_int8_layers(model)) == 7
