"""Load float models from the hub or a directory, and create sample batches for them."""

import os
import pickle
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib.resources import files
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from workbench.checkpoints import compressed_reader, limits, smoothquant
from workbench.checkpoints.manifest import FORMAT
from workbench.checkpoints.preprocessors import (
    load_preprocessor,
    load_saved_tokenizer,
    make_preprocessing_error,
)
from workbench.checkpoints.source import CONFIG_NAME, PICKLE_NAME, SAFETENSORS_NAME, Checkpoint
from workbench.core.batches import Batch
from workbench.core.error_formatting import summarize_error
from workbench.core.errors import DataError, ModelError, WorkbenchError

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS_PER_BATCH = 4
MAX_TOKEN_COUNT = 128
MAX_TEXT_LENGTH = 64 * MAX_TOKEN_COUNT  # characters; a tokenizer truncates only after tokenizing
SAMPLE_IMAGE_COUNT = 12
GENERATED_SEQUENCE_COUNT, MAX_GENERATED_LENGTH = 32, 32
# Few tasks save a pooler, and inference reads none of the others.
OPTIONAL_TENSOR_PATTERN = re.compile(
    r"pooler\.|(mask_token|masked_spec_embed|num_batches_tracked)$"
)
PRETRAINING_HEAD_SUFFIXES = ("ForMaskedLM", "ForPreTraining")


@contextmanager
def translate_hub_errors(source: str | PathLike[str]) -> Iterator[str]:
    """Yield `source` as a name for transformers, and convert its errors to ModelError."""
    name = str(Path(source).expanduser()) if str(source).startswith("~") else str(source).strip()
    try:
        yield name
    except WorkbenchError:
        raise
    except Exception as error:  # transformers raises many types on a corrupt file
        hint = (
            "Copy the whole folder again, or write it with save_pretrained."
            if os.path.isdir(name)
            else f"Give the name of a public transformers model, such as {DEFAULT_MODEL}, or a "
            "folder from save_pretrained."
        )
        raise ModelError(f"Could not load {name!r}: {summarize_error(error)}. {hint}") from error


def read_config(checkpoint: Checkpoint) -> Any:
    """Read the config. Reject a local one that declares a model far larger than its weights."""
    import transformers

    name, is_local = checkpoint.name, not checkpoint.is_on_hub
    if checkpoint.config and is_local:  # on the hub, reading it resolves the revision
        limits.check_settings(checkpoint.config)
    options = {"revision": checkpoint.revision, "trust_remote_code": False}
    config = transformers.AutoConfig.from_pretrained(name, **options)
    if is_local and (
        weight_files := [*Path(name).glob("*.safetensors"), *Path(name).glob("*.bin")]
    ):
        if (build_model := get_model_class(config)) is transformers.AutoModel:
            build_model = partial(build_model.from_config, trust_remote_code=False)
        limits.check_size(build_model, config, sum(file.stat().st_size for file in weight_files))
    return config


def _load_pretrained(model_class: Any, name: str, source: str | None, **options: Any) -> Any:
    """Load in float32, and reject missing weights, which transformers would randomly initialize."""
    model, loading_info = model_class.from_pretrained(
        source,
        dtype=torch.float32,
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # so that loading_info lists them
        **options,
    )
    problems = [
        f"{key!r} is {list(saved_shape)}, not {list(expected_shape)}"
        for key, saved_shape, expected_shape in sorted(loading_info["mismatched_keys"])
    ] + [
        f"{key!r} is missing"
        for key in sorted(loading_info["missing_keys"])
        if not OPTIONAL_TENSOR_PATTERN.search(key)
    ]
    if problems:
        raise ModelError(
            f"The weights of {name!r} do not fit its {CONFIG_NAME}: {problems[0]}. "
            "Copy the whole folder again."
        )
    return model


def get_model_class(config: Any) -> Any:
    """Return the float model's class, with its task head but no encoder pretraining head."""
    import transformers

    architecture = (config.architectures or [""])[0]
    # transformers would read SmoothQuant's int8 as floats, and only simulate compressed-tensors.
    is_workbench_format = getattr(config, "quantization_config", None) == {"quant_method": FORMAT}
    if (
        is_workbench_format
        or architecture == smoothquant.ARCHITECTURE
        or compressed_reader.is_compressed_tensors(config.to_dict())
    ):
        raise ModelError(
            f"{config.name_or_path!r} is quantized already. Open it with wb.load, or as floats "
            "with wb.load_dequantized."
        )
    if config.model_type == "timm_wrapper" and config.num_labels:  # whose config names no class
        architecture = "TimmWrapperForImageClassification"
    model_class = getattr(transformers, architecture, None)
    if architecture.endswith(PRETRAINING_HEAD_SUFFIXES) or not hasattr(
        model_class, "base_model_prefix"
    ):
        return transformers.AutoModel
    return model_class


def open_checkpoint(name: str, revision: str | None = None) -> Checkpoint:
    checkpoint = Checkpoint(name, revision=revision)
    if not checkpoint.directory.is_dir():  # a legacy hub name has no owner prefix
        checkpoint.is_on_hub, checkpoint.name = True, name
    return checkpoint


def build_from_state_dict(
    model_class: Any, config: Any, checkpoint: Checkpoint, state_dict: dict[str, Tensor]
) -> nn.Module:
    """Build the model that transformers would load from `checkpoint`, using `state_dict`."""
    import transformers

    if model_class is transformers.AutoModel:
        with torch.device("meta"):
            model_class = type(model_class.from_config(config, trust_remote_code=False))
    model = _load_pretrained(
        model_class, checkpoint.name, None, config=config, state_dict=state_dict
    )
    model.name_or_path = model.config.name_or_path = checkpoint.name
    if model.can_generate():
        generation_settings = checkpoint.read_json("generation_config.json")
        model.generation_config = (
            transformers.GenerationConfig.from_dict(generation_settings)
            if generation_settings
            else transformers.GenerationConfig.from_model_config(dict(checkpoint.config))
        )
    return model.eval()


def load_model(
    source: str | PathLike[str], *, allow_pickle: bool = True, revision: str | None = None
) -> nn.Module:
    """Load a float transformers model. No code from the hub is run.

    Args:
        source: A hub name, or a directory written by `save_pretrained`.
        allow_pickle: Whether to accept pickled weights. If False, safetensors are required.
        revision: A branch, tag or commit on the hub. By default, the main branch.

    Returns:
        The model in float32 and eval mode.
    """
    with translate_hub_errors(source) as name:
        options = {"trust_remote_code": False, "use_safetensors": None if allow_pickle else True}
        checkpoint = open_checkpoint(name, revision)
        model_class = get_model_class(config := read_config(checkpoint))
        if hasattr(model_class, "generate"):
            checkpoint.read_json("generation_config.json")  # transformers ignores a failure here
        try:
            return _load_pretrained(
                model_class, name, name, revision=checkpoint.revision, **options
            ).eval()
        except pickle.UnpicklingError:  # torch rejects its legacy format, which Checkpoint reads
            return build_from_state_dict(model_class, config, checkpoint, checkpoint.tensors)
        except OSError:
            # transformers reports a failed download as a missing file. This raises the real cause.
            if (
                checkpoint.is_on_hub
                and not checkpoint.find_shards(SAFETENSORS_NAME)
                and allow_pickle
            ):
                checkpoint.find_shards(PICKLE_NAME)
            raise


def _read_sample_texts() -> list[str]:
    return files(__package__).joinpath("samples.txt").read_text("utf-8").splitlines()


def load_sample_photos() -> list[Any]:
    """Return crops of matplotlib's sample photograph: for demos, not production calibration."""
    from matplotlib.cbook import get_sample_data
    from PIL import Image

    photo = Image.open(str(get_sample_data("grace_hopper.jpg", asfileobj=False))).convert("RGB")
    crop_size, generator = min(photo.size) // 2, torch.Generator().manual_seed(0)
    corners = torch.randint(crop_size, (SAMPLE_IMAGE_COUNT, 2), generator=generator).tolist()
    return [photo.crop((x, y, x + crop_size, y + crop_size)) for x, y in corners]


def _preprocess_inputs(
    model: nn.Module, modality: str, preprocessor: Any, inputs: Any, **options: Any
) -> Any:
    try:
        return dict(preprocessor(inputs, return_tensors="pt", **options))
    except Exception as error:  # some preprocessor settings are first read in this call
        raise make_preprocessing_error(model, modality, error) from error


def get_tokenizer(model: nn.Module) -> Any:
    tokenizer = load_saved_tokenizer(model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer


def create_image_batches(model: nn.Module, images: Iterable[Any]) -> list[Batch]:
    processor = load_preprocessor(model, "pixel_values", "AutoImageProcessor", "images")
    return [_preprocess_inputs(model, "images", processor, image) for image in images]


def _generate_token_batches(model: Any) -> list[Batch]:
    """Sample token ids from a language model, as a substitute for text if it has no tokenizer."""
    length = min(
        MAX_GENERATED_LENGTH, getattr(model.config, "max_position_embeddings", MAX_GENERATED_LENGTH)
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        start_ids = torch.randint(model.config.vocab_size, (GENERATED_SEQUENCE_COUNT, 1)).to(
            model.device
        )
        options = {"do_sample": True, "max_new_tokens": length - 1, "min_new_tokens": length - 1}
        ids = model.generate(start_ids, attention_mask=torch.ones_like(start_ids), **options)
    return [{"input_ids": rows} for rows in ids.cpu().split(TEXTS_PER_BATCH)]


def sample_batches(model: Any, texts: Sequence[str] | None = None) -> list[Batch]:
    """Create batches for a text or image model from transformers.

    Args:
        model: The model whose tokenizer or image processor prepares the batches.
        texts: The texts to tokenize, each truncated to 128 tokens. By default, the bundled
            sentences or photograph crops; a language model with no tokenizer generates token ids.

    Returns:
        A list of batches, each a dict of keyword arguments for `model`.
    """
    if texts is None and getattr(model, "main_input_name", "") == "pixel_values":
        return create_image_batches(model, load_sample_photos())
    try:
        tokenizer, batches = get_tokenizer(model), []
    except DataError:
        is_causal_lm = type(model).__name__.endswith(("ForCausalLM", "LMHeadModel"))
        if texts is None and is_causal_lm and hasattr(model, "generate"):
            return _generate_token_batches(model)
        raise
    texts = [text for text in (_read_sample_texts() if texts is None else texts) if text.strip()]
    for start in range(0, len(texts), TEXTS_PER_BATCH):
        rows = [text[:MAX_TEXT_LENGTH] for text in texts[start : start + TEXTS_PER_BATCH]]
        options = {"padding": True, "truncation": True, "max_length": MAX_TOKEN_COUNT}
        batch = _preprocess_inputs(model, "text", tokenizer, rows, **options)
        if model.config.is_encoder_decoder:
            batch["decoder_input_ids"] = batch["input_ids"]
            batch["decoder_attention_mask"] = batch["attention_mask"]
        batches.append(batch)
    return batches
