"""Fuzz targets. Each fills a directory and returns a callable that loads and uses its files."""

import json
import shutil
from contextlib import suppress
from dataclasses import fields
from functools import cache, partial
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import transformers
from PIL import Image

import workbench as wb
from tests.support import ROOT, build_mlp
from tests.zoo import AllLayersModel, create_batch
from workbench.checkpoints import manifest as manifest_io
from workbench.cli import offloaded_quantization
from workbench.executors.jobs import Host
from workbench.loading import hub
from workbench.quantization.offload import pipeline
from workbench.search import runs, trials
from workbench.search.sweep import Sweep, Trial
from workbench.torch_int.models.opt import Int8OPTForCausalLM

INPUT_IDS = torch.tensor([[5, 6, 7]])
TEXTS = ["The café opens at nine, they say.", 'She said "no"; he left.', "Rain in the west"]
MODEL_SIZES = {
    "vocab_size": 32,
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def _build_llama():
    config = transformers.LlamaConfig(**MODEL_SIZES, intermediate_size=16)
    return transformers.LlamaForCausalLM(config).eval()


def _run_model(model, *arguments):
    repr(wb.summary(model))
    model(*(arguments or [INPUT_IDS]))


def _update_checksum(directory):
    """Recompute the manifest's sha256, which would otherwise reject every weights mutation."""
    with suppress(wb.WorkbenchError, OSError):
        manifest = manifest_io.read_manifest(directory)
        if manifest["weights"].get("sha256"):
            manifest["weights"]["sha256"] = manifest_io.compute_file_digest(
                directory / manifest["weights"]["file"]
            )
            (directory / manifest_io.MANIFEST_NAME).write_text(json.dumps(manifest))
    return directory


def prepare_native_with_skeleton(directory):
    ignored = shutil.ignore_patterns("example.*")
    shutil.copytree(
        ROOT / "tests/checkpoints/version-1", directory, ignore=ignored, dirs_exist_ok=True
    )
    skeleton = AllLayersModel()
    return lambda: _run_model(wb.load(_update_checksum(directory), skeleton), *create_batch(1))


def prepare_native_checkpoint(directory):
    wb.save(wb.quantize(_build_llama(), "static", calibration=[INPUT_IDS]), directory)
    return lambda: _run_model(wb.load(_update_checksum(directory)))


def _build_smoothquant_model():
    model = transformers.OPTForCausalLM(
        transformers.OPTConfig(**MODEL_SIZES, ffn_dim=16, word_embed_proj_dim=16)
    )
    names = "attn_input", "q_output", "k_output", "v_output", "out_input", "fc1_input", "fc2_input"
    return Int8OPTForCausalLM.from_float(model, [{f"{name}_scale": 0.02 for name in names}])


def prepare_smoothquant(directory):
    model = _build_smoothquant_model()
    model.save_pretrained(directory)
    (directory / "model.safetensors").unlink()
    torch.save(model.state_dict(), directory / "pytorch_model.bin")
    return lambda: _run_model(wb.load(directory))


def prepare_native_with_adapters(directory):
    _build_smoothquant_model().save_pretrained(source := directory.with_suffix(".source"))
    wb.save(wb.load(source), directory)
    return lambda: _run_model(wb.load(_update_checksum(directory)))


def _prepare_compressed_tensors(kind, directory):
    shutil.copytree(ROOT / "tests/checkpoints/llm-compressor" / kind, directory, dirs_exist_ok=True)
    return lambda: _run_model(wb.load(directory))


def prepare_float_model(directory):
    _build_llama().save_pretrained(directory, max_shard_size="5KB")
    return lambda: wb.load_model(directory)(INPUT_IDS)


def prepare_float_pickle(directory):
    model = transformers.BertModel(transformers.BertConfig(**MODEL_SIZES, intermediate_size=16))
    model.config.save_pretrained(directory)
    torch.save(model.state_dict(), directory / "pytorch_model.bin")
    return lambda: wb.load_model(directory)(INPUT_IDS)


def prepare_legacy_pickle(directory):
    load = prepare_float_pickle(directory)
    path = directory / "pytorch_model.bin"
    torch.save(torch.load(path), path, _use_new_zipfile_serialization=False)
    return load


def prepare_offloaded_model(directory):
    _build_llama().save_pretrained(directory)
    return lambda: offloaded_quantization.quantize_checkpoint(
        directory, directory / "out", "dynamic"
    )


def _prepare_interrupted_run(owner, function_name, directory):
    """Interrupt a run when it calls `function_name` of `owner`."""
    _build_llama().save_pretrained(source := directory.with_suffix(".source"))
    config = wb.QConfig(activations="static", rounding="compensated")

    def run_quantization(output_directory):
        offloaded_quantization.quantize_checkpoint(
            source, output_directory, config, lambda model: [INPUT_IDS]
        )
        return manifest_io.read_manifest(output_directory)["weights"]["sha256"]

    expected = run_quantization(directory.with_suffix(".uninterrupted"))
    with mock.patch.object(owner, function_name, side_effect=EOFError), suppress(EOFError):
        run_quantization(directory)

    def resume_quantization():
        assert run_quantization(directory) == expected

    return resume_quantization


def prepare_act_scales(directory):
    torch.save({"0": torch.rand(32) + 1, "2": torch.rand(64) + 1}, directory / "scales.pt")
    model, x = build_mlp(), torch.ones(32)
    return lambda: _run_model(
        wb.quantize(model, "smoothquant", calibration=directory / "scales.pt"), x
    )


def create_fake_model(input_name, directory):
    """Return an object with only the model attributes that wb.load_data reads."""
    config = SimpleNamespace(is_encoder_decoder=False)
    return SimpleNamespace(name_or_path=str(directory), main_input_name=input_name, config=config)


def _save_tokenizer(directory):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "rain"]
    transformers.BertTokenizer({word: i for i, word in enumerate(words)}).save_pretrained(directory)
    return create_fake_model("input_ids", directory)


def prepare_tokenizer(directory):
    model = _save_tokenizer(directory)
    return lambda: wb.sample_batches(model, TEXTS)


def _create_data_loader(model, directory):
    """Return a callable that loads each file in `directory` whose content is new."""

    @cache
    def load_file(path, content):
        assert wb.load_data(model, path)

    return lambda: [load_file(path, path.read_bytes()) for path in directory.iterdir()]


def prepare_texts(directory):
    quoted = [text.replace('"', '""') for text in TEXTS]
    for name, lines in {
        "a.txt": TEXTS,
        "a.csv": ["id,text", *(f'{i},"{text}"' for i, text in enumerate(quoted))],
        "b.csv": [f'{i};"{text}"' for i, text in enumerate(quoted)],
        "a.tsv": ["sentence\tlabel", *(f"{text}\t1" for text in TEXTS)],
        "a.jsonl": [json.dumps({"id": 1, "text": text}) for text in TEXTS],
    }.items():
        (directory / name).write_text("\n".join(lines), "utf-8")
    return _create_data_loader(_save_tokenizer(directory.with_suffix(".source")), directory)


def prepare_arrays(directory):
    np.save(directory / "a.npy", np.ones((9, 4)))
    np.savez(directory / "a.npz", np.ones((9, 4)), np.arange(9))
    np.savez_compressed(directory / "b.npz", input=np.ones((9, 4), np.float32))
    return _create_data_loader(build_mlp(), directory)


def prepare_images(directory):
    image, exif = hub.load_sample_photos()[0].resize((24, 16)), Image.Exif()
    exif[0x0112] = 6  # orientation: rotated by 90 degrees
    for suffix in ("png", "jpg", "bmp", "webp"):
        image.save(directory / f"a.{suffix}", exif=exif)
    source = directory.with_suffix(".source")
    transformers.ConvNextImageProcessor(size={"shortest_edge": 32}).save_pretrained(source)
    return _create_data_loader(create_fake_model("pixel_values", source), directory)


def prepare_image_processor(directory):
    transformers.ConvNextImageProcessor(size={"shortest_edge": 32}).save_pretrained(directory)
    return lambda: hub.create_image_batches(
        create_fake_model("pixel_values", directory), [Image.new("RGB", (9, 7))]
    )


def prepare_qconfig(directory):
    config = wb.QConfig(overrides={"0": "float", torch.nn.Linear: {"weight_bits": 6}})
    (path := directory / "qconfig.json").write_text(config.to_json())
    model = build_mlp()
    return lambda: wb.quantize(model, wb.QConfig.from_json(path.read_text(errors="replace")))


def prepare_saved_runs(directory):
    patched_environment = mock.patch.dict("os.environ", WORKBENCH_RUNS=str(directory))
    string_fields = dict.fromkeys(["model", "qconfig", "engine", "code", "time"], "x")
    with patched_environment:
        for name in "ab":
            runs.save_run(
                runs.Run(**string_fields, sqnr_db=30.0, megabytes=1.0, speedup=2.0, id=name)
            )

    @patched_environment
    def render_runs():
        result = wb.runs()
        assert result.runs  # a corrupt file must not hide the others
        assert {type(value) for run in result.runs for value in (run.speedup, run.sqnr_db)} == {
            float
        }
        result._repr_html_()

    return render_runs


def prepare_trial_cache(directory):
    trial_cache, trial_config = (
        trials.TrialCache(directory),
        trials.TrialConfig(wb.QConfig(), "auto", (), 1, 1.0, False),
    )
    host = Host(**{field.name: "x" for field in fields(Host)})
    values = {
        field.name: "x" if field.type is str else 1.5 for field in fields(trials.TrialMetrics)
    }
    trial_cache.save_metrics("model", trial_config, host, trials.TrialMetrics(**values))

    def read_trial():
        if metrics := trial_cache.load_metrics("model", trial_config, [host]):
            repr(Sweep((Trial("model", "dynamic", "auto", metrics=metrics),)))

    return read_trial


# Each key seeds its loader's mutations, so renaming a key changes the cases.
LOADERS = {
    "ours": prepare_native_checkpoint,
    "ours_with_a_skeleton": prepare_native_with_skeleton,
    "ours_with_adapters": prepare_native_with_adapters,
    "smoothquant": prepare_smoothquant,
    "float_model": prepare_float_model,
    "float_pickle": prepare_float_pickle,
    "legacy_pickle": prepare_legacy_pickle,
    "float_on_disk": prepare_offloaded_model,
    "act_scales": prepare_act_scales,
    "tokenizer": prepare_tokenizer,
    "texts": prepare_texts,
    "arrays": prepare_arrays,
    "images": prepare_images,
    "image_processor": prepare_image_processor,
    "qconfig": prepare_qconfig,
    "saved_runs": prepare_saved_runs,
    "kept_trials": prepare_trial_cache,
    **{kind: partial(_prepare_compressed_tensors, kind) for kind in ("w4a16", "w8a8-static")},
    "resumed_before_rounding": partial(
        _prepare_interrupted_run, pipeline._ResumablePipeline, "_quantize_group"
    ),
    "resumed_before_saving": partial(_prepare_interrupted_run, offloaded_quantization, "save"),
}
