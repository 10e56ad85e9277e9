"""A checkpoint that SmoothQuant's own exporter wrote."""

import copy
import json
import os
import pickle
import shutil

import pytest
import torch
from huggingface_hub import constants as hub_constants
from safetensors.torch import load_file, save_file

import workbench as wb
from tests.support import compute_sqnr_db, get_int8_layers, get_shared_path, record_op_names

LAYER_NAME = "model.decoder.layers.1"


@pytest.fixture(scope="module")
def directory():
    return get_shared_path("opt-smoothquant-tiny")


@pytest.fixture(scope="module")
def expected():
    return load_file(get_shared_path("opt-smoothquant-tiny.expected.safetensors"))


@pytest.fixture(scope="module")
def model(directory):
    return wb.load(directory)


@pytest.fixture
def write_edited_checkpoint(directory, tmp_path):
    """Return a function that writes a safetensors copy, modified by `edit_tensors`."""

    def write_checkpoint(edit_tensors=lambda tensors: None, **settings):
        tensors = torch.load(directory / "pytorch_model.bin", weights_only=True)
        tensors = {name: tensor.clone() for name, tensor in tensors.items()}
        edit_tensors(tensors)
        save_file(tensors, tmp_path / "model.safetensors")
        config = json.loads((directory / "config.json").read_text())
        (tmp_path / "config.json").write_text(json.dumps(config | settings))
        return tmp_path

    return write_checkpoint


def generate_greedily(model, input_ids, **options):
    return model.generate(
        input_ids, max_new_tokens=12, min_new_tokens=12, do_sample=False, **options
    )


def test_matches_upstream_on_every_engine(directory, expected, model, engine):
    loaded = wb.load(directory, engine=engine.name)
    logits = loaded(expected["input_ids"]).logits
    assert compute_sqnr_db(expected["logits"], logits) >= 45
    assert logits.equal(model(expected["input_ids"]).logits)
    assert {layer.engine.name for layer in get_int8_layers(loaded).values()} == {engine.name}
    prompt = expected["input_ids"][:, :9]
    assert generate_greedily(loaded, prompt).equal(
        generate_greedily(loaded, prompt, use_cache=False)
    )


def test_linear_layers_attention_gemms_and_kv_cache_are_int8(model, expected):
    ops = record_op_names(lambda: model(expected["input_ids"]))
    assert (ops.count("workbench::linear"), ops.count("workbench::batched_sums")) == (12, 4)
    assert not {"aten::bmm", "aten::scaled_dot_product_attention"} & set(ops)
    prompt = expected["input_ids"][:1, :5]
    cache = model(prompt, use_cache=True)[1]
    assert (cache.layers[0].keys.dtype, cache.get_seq_length()) == (torch.int8, 5)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize(
    "options", [{}, {"use_cache": False}, {"cache_implementation": "static"}, {"num_beams": 2}]
)
def test_padded_batch_matches_unbatched_generation(model, expected, attention, options):
    model = copy.deepcopy(model)
    model.set_attn_implementation(attention)
    input_ids = expected["input_ids"][:1, :11].repeat(2, 1)
    mask = torch.ones_like(input_ids)
    input_ids[1, :4], mask[1, :4] = 1, 0
    batch_tokens = generate_greedily(model, input_ids, attention_mask=mask, **options)
    beam_count = options.get("num_beams", 1)
    assert batch_tokens[0].equal(
        generate_greedily(model, input_ids[:1], num_beams=beam_count, use_cache=False)[0]
    )
    assert batch_tokens[1, 4:].equal(
        generate_greedily(model, input_ids[1:, 4:], num_beams=beam_count)[0]
    )


def test_legacy_layout_is_detected_without_int8_architecture(
    write_edited_checkpoint, model, expected
):
    def convert_to_legacy_layout(tensors):
        del tensors["lm_head.weight"]
        for name, tensor in tensors.items():
            if "layer_norm" in name:
                tensors[name] = tensor.float()
            elif name.endswith(".bias"):
                tensors[name] = tensor[None]

    loaded = wb.load(
        write_edited_checkpoint(convert_to_legacy_layout, architectures=["OPTForCausalLM"])
    )
    assert loaded(expected["input_ids"]).logits.equal(model(expected["input_ids"]).logits)
    assert loaded.lm_head.weight is loaded.model.decoder.embed_tokens.weight


def test_sharded_checkpoint_loads_and_validates_index(write_edited_checkpoint, model, expected):
    directory = write_edited_checkpoint()
    tensors = load_file(directory / "model.safetensors")
    weight_map = {name: f"part-{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for filename in set(weight_map.values()):
        save_file(
            {name: tensors[name] for name in weight_map if weight_map[name] == filename},
            directory / filename,
        )
    (directory / "model.safetensors").unlink()
    index = directory / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": weight_map}))
    assert wb.load(directory)(expected["input_ids"]).logits.equal(
        model(expected["input_ids"]).logits
    )
    (directory / "part-1.safetensors").unlink()
    with pytest.raises(wb.WorkbenchError, match=r"lacks part-1\.safetensors"):
        wb.load(directory)
    index.write_text(json.dumps({"weight_map": {"x": "../part-0.safetensors"}}))
    with pytest.raises(wb.WorkbenchError, match="a file in another directory"):
        wb.load(directory)


def test_load_resolves_hub_name(directory, model, expected, tmp_path, monkeypatch):
    """Load through huggingface_hub's client, from its offline cache."""
    commit = "0" * 40
    for name in ("smoothquant", "native"):
        (refs := tmp_path / f"models--someone--{name}/refs").mkdir(parents=True)
        (refs / "main").write_text(commit)
        (refs.parent / "snapshots").mkdir()
    (tmp_path / "models--someone--smoothquant/snapshots" / commit).symlink_to(directory)
    wb.save(model, tmp_path / "models--someone--native/snapshots" / commit)
    monkeypatch.setattr(hub_constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(hub_constants, "HF_HUB_OFFLINE", True)
    input_ids = expected["input_ids"]
    for name in ("someone/smoothquant", "someone/native"):
        assert wb.load(name)(input_ids).logits.equal(model(input_ids).logits)
    with pytest.raises(wb.WorkbenchError, match="no such directory, and the hub download failed"):
        wb.load("someone/absent")


@pytest.mark.filterwarnings("ignore:wb.generate runs transformers' own")
def test_wb_generate_matches_transformers(model, expected):
    prompt = expected["input_ids"][:, :9]
    expected_tokens = model.generate(prompt, max_new_tokens=12, do_sample=False)
    assert wb.generate(model, prompt, max_new_tokens=12).equal(expected_tokens)


def test_loaded_model_supports_save_copy_cast_and_fuse(model, expected, tmp_path):
    input_ids = expected["input_ids"]
    logits = model(input_ids).logits
    wb.save(model, tmp_path)
    for restored in (wb.load(tmp_path), pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert restored.to("cpu")(input_ids).logits.equal(logits)
    summary = wb.summary(wb.load(tmp_path))
    assert sum(layer.precision == "W8A8 static" for layer in summary.layers) == 12
    assert "lm_head" in summary.in_float
    bfloat16_model = copy.deepcopy(model).to(torch.bfloat16)
    assert bfloat16_model.model.decoder.layers[0].self_attn.factors.dtype == torch.float32
    assert compute_sqnr_db(logits, bfloat16_model(input_ids).logits) > 20
    assert compute_sqnr_db(logits, wb.fuse(model)(input_ids).logits) > 35


def test_load_dequantized_returns_standard_opt(directory, model, expected):
    float_model, input_ids = wb.load_dequantized(directory), expected["input_ids"]
    assert type(float_model.model.decoder.layers[0].self_attn).__name__ == "OPTAttention"
    assert compute_sqnr_db(float_model(input_ids).logits, model(input_ids).logits) > 20
    with pytest.raises(wb.WorkbenchError, match=r"quantized already.*wb\.load"):
        wb.load_model(directory)


def test_torch_ao_engine_falls_back_to_native_engine(directory, model, expected):
    engine_names = [
        engine.name for engine in wb.engines() if engine.is_torch_ao and engine.available
    ]
    loaded = wb.load(directory, engine=engine_names[0])
    assert loaded(expected["input_ids"]).logits.equal(model(expected["input_ids"]).logits)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("fc1.b", None, "is missing"),
        ("self_attn.pv_bmm.a", None, "is missing"),
        ("final_layer_norm.bias", None, "is missing"),
        ("fc2.weight", torch.zeros(64, 255, dtype=torch.int8), r"has the shape \[64, 255\]"),
        ("fc1.weight", torch.zeros(256, 64), "is torch.float32, where torch.int8"),
        ("fc1.a", torch.tensor(torch.nan), "holds NaN"),
        ("self_attn.qk_bmm.a", torch.tensor(0.0), "is a scale that is not positive"),
        ("fc3.weight", torch.zeros(1), "is unexpected"),
    ],
)
def test_error_names_invalid_tensor(write_edited_checkpoint, name, value, message):
    def edit_tensors(tensors):
        tensors.pop(f"{LAYER_NAME}.{name}", None)
        tensors |= {} if value is None else {f"{LAYER_NAME}.{name}": value}

    with pytest.raises(wb.WorkbenchError, match=f"'{LAYER_NAME}.{name}' {message}"):
        wb.load(write_edited_checkpoint(edit_tensors))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"do_layer_norm_before": False}, "needs do_layer_norm_before=True"),
        ({"num_attention_heads": 5}, "does not describe a OPTForCausalLM"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers is more"),
        ({"hidden_size": "wide"}, "does not describe"),
    ],
)
def test_error_names_invalid_config(write_edited_checkpoint, settings, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.load(write_edited_checkpoint(**settings))


@pytest.mark.parametrize("filename", ["pytorch_model.bin", "config.json", "model.safetensors"])
@pytest.mark.parametrize("size_fraction", [0, 0.01, 0.9])
def test_error_names_truncated_file(
    directory, write_edited_checkpoint, tmp_path, filename, size_fraction
):
    if filename == "model.safetensors":
        write_edited_checkpoint()
    else:
        shutil.copytree(directory, tmp_path, dirs_exist_ok=True, copy_function=shutil.copyfile)
        tmp_path.chmod(0o700)
    content = (tmp_path / filename).read_bytes()
    (tmp_path / filename).write_bytes(content[: int(size_fraction * len(content))])
    with pytest.raises(wb.WorkbenchError, match=f"{filename} is (truncated or )?damaged"):
        wb.load(tmp_path)


class CreatesDirectory:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_pickle_executes_no_code(directory, tmp_path):
    shutil.copyfile(directory / "config.json", tmp_path / "config.json")
    torch.save({"weight": CreatesDirectory(tmp_path / "ran")}, tmp_path / "pytorch_model.bin")
    with pytest.raises(wb.WorkbenchError, match="could run code"):
        wb.load(tmp_path)
    assert not (tmp_path / "ran").exists()
    with pytest.raises(wb.WorkbenchError, match="pickles are not loaded"):
        wb.load(directory, allow_pickle=False)
