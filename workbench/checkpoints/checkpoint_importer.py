"""Builds a transformers model from a third-party checkpoint, validating each tensor."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from workbench.checkpoints import skeletons
from workbench.checkpoints.slots import get_float_slots
from workbench.checkpoints.source import CONFIG_NAME, HUB_NAME_PATTERN, Checkpoint
from workbench.core.error_formatting import summarize_error
from workbench.core.errors import FormatError
from workbench.core.modules import copy_model
from workbench.core.torch_internals import is_non_persistent_buffer
from workbench.engines.interface import Engine
from workbench.engines.layer_params import QuantizedLayerParams, Scheme
from workbench.layers import catalog
from workbench.quantization.qconfig import QConfig, create_float_overrides
from workbench.quantization.record import LayerRecord, QuantizationRecord, attach_record

TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "vocab.json")
# Older releases of transformers saved these buffers, which are computed from the config.
DERIVED_BUFFER_PATTERNS = (r"rotary_emb\.inv_freq$", r"position_ids$")


class CheckpointImporter:
    def __init__(
        self,
        checkpoint: Checkpoint,
        model_class: str,
        skeleton: nn.Module | None,
        engine: Engine,
    ) -> None:
        self.checkpoint, self.engine = checkpoint, engine
        self.model: Any = (
            self._build_skeleton(model_class) if skeleton is None else copy_model(skeleton)
        )
        self.model.float()
        self.saved_names = _map_to_saved_names(self.model, checkpoint.tensors)
        self.remaining_tensors = {
            name: checkpoint.tensors[saved_name] for name, saved_name in self.saved_names.items()
        }
        self._records = {
            name: LayerRecord(name, base.__name__, "the checkpoint keeps it in float")
            for name, module in self.model.named_modules()
            if (base := catalog.find_supported_base(module))
        }
        self._configs: dict[str, QConfig] = {}

    def _build_skeleton(self, model_class: str) -> nn.Module:
        checkpoint = self.checkpoint
        config = {**checkpoint.config, "architectures": [model_class], "dtype": "float32"}
        for key in ("quantization_config", "compression_config", "torch_dtype"):
            config.pop(key, None)
        config["_name_or_path"] = self._find_tokenizer_source()
        description = {
            "class": model_class,
            "config": config,
            "attention": None,
            "generation_config": checkpoint.read_json("generation_config.json"),
        }
        weight_bytes = sum(tensor.nbytes for tensor in checkpoint.tensors.values())
        try:
            if config.get("num_hidden_layers", 0) > len(checkpoint.tensors):
                raise ValueError("num_hidden_layers is more than there are tensors")
            model: Any = skeletons.rebuild_model(description, weight_bytes)
        except FormatError:
            raise
        except Exception as error:  # each config class raises its own exception types
            raise FormatError(
                f"The {CONFIG_NAME} of {checkpoint.name} does not describe a {model_class} "
                f"({summarize_error(error)}). Copy it again from the source of the weights."
            ) from error
        model.tie_weights()
        return model

    def _find_tokenizer_source(self) -> str:
        """Return the checkpoint's name, or its float base model's if it has no tokenizer."""
        base_model_name = self.checkpoint.config.get("_name_or_path")
        if isinstance(base_model_name, str) and HUB_NAME_PATTERN.fullmatch(base_model_name):
            has_tokenizer = any(map(self.checkpoint.find_file, TOKENIZER_FILES))
            if not has_tokenizer and Checkpoint(base_model_name).is_on_hub:
                return base_model_name
        return self.checkpoint.name

    def make_tensor_error(self, name: str, problem: str) -> FormatError:
        saved_name = self.saved_names.get(name, name)
        return FormatError(
            f"In {self.checkpoint.name}, the tensor {saved_name!r} {problem}. "
            f"Copy the checkpoint again, with its own {CONFIG_NAME}."
        )

    def pop_tensor(self, name: str, dtype: torch.dtype, *shapes: tuple[int, ...]) -> Tensor:
        """Remove tensor `name` from `remaining_tensors` and return a copy with shape `shapes[0]`.

        It may be saved in any of `shapes`, and for a float32 `dtype` in 16 to 64-bit floats.
        """
        if name not in self.remaining_tensors:
            raise self.make_tensor_error(name, "is missing")
        tensor = self.remaining_tensors.pop(name).detach()
        is_castable = dtype == torch.float32 and tensor.is_floating_point() and tensor.itemsize > 1
        if tensor.dtype != dtype and not is_castable:
            expected_dtype = "a float type" if dtype == torch.float32 else dtype
            raise self.make_tensor_error(
                name, f"is {tensor.dtype}, where {expected_dtype} is expected"
            )
        if tensor.shape not in shapes:
            raise self.make_tensor_error(
                name, f"has the shape {list(tensor.shape)}, not {list(shapes[0])}"
            )
        return tensor.to(dtype, copy=True, memory_format=torch.contiguous_format).view(shapes[0])

    def pop_finite_tensor(
        self, name: str, *shapes: tuple[int, ...], require_positive: bool = False
    ) -> Tensor:
        tensor = self.pop_tensor(name, torch.float32, *shapes)
        if not tensor.isfinite().all():
            raise self.make_tensor_error(name, "holds NaN or infinity")
        if require_positive and not (tensor > 0).all():
            raise self.make_tensor_error(name, "is a scale that is not positive")
        return tensor

    def replace_layer(
        self, name: str, scheme: Scheme, params: QuantizedLayerParams, note: str = ""
    ) -> None:
        """Replace the float layer `name` with an int8 layer built from `params`."""
        float_layer = self.model.get_submodule(name)
        if not isinstance(float_layer, nn.Embedding):
            params = replace(params, input_multiplier=torch.ones(params.quantized_weight.shape[1]))
        if scheme.input_mode == "static":
            params = replace(params, output_range=torch.zeros(2))  # unknown
        layer = catalog.build_int8_layer(float_layer, scheme, params, self.engine)
        self.model.set_submodule(name, layer)
        record_name = (
            name if name in self._records else name.rpartition(".")[0]
        )  # inside an adapter
        self._records[record_name] = replace(self._records[record_name], name=name, note=note)
        self._configs[record_name] = _convert_to_qconfig(scheme)

    def finalize_model(self, groups: Iterable[tuple[str, ...]] = ()) -> nn.Module:
        """Load the float tensors and return the model. Reject missing or unexpected tensors."""
        slots_by_tensor = defaultdict(list)
        for name, (owner, key) in get_float_slots(self.model).items():
            if is_non_persistent_buffer(owner, key):
                self.remaining_tensors.pop(name, None)
            else:
                slots_by_tensor[getattr(owner, key)].append((name, owner, key))
        for placeholder, slots in slots_by_tensor.items():
            self._load_tied_tensors(placeholder, slots)
        ignored_patterns = (
            *DERIVED_BUFFER_PATTERNS,
            *(self.model._keys_to_ignore_on_load_unexpected or ()),
        )
        for name in self.remaining_tensors:
            if not any(re.search(pattern, name) for pattern in ignored_patterns):
                raise self.make_tensor_error(
                    name, f"is unexpected in a {type(self.model).__name__} with this config"
                )
        records = tuple(self._records.values())
        attach_record(
            self.model, QuantizationRecord(self._infer_qconfig(), records, tuple(groups), (), None)
        )
        return self.model.eval().requires_grad_(False)

    def _load_tied_tensors(
        self, placeholder: Tensor, slots: list[tuple[str, nn.Module, str]]
    ) -> None:
        """Load tied `slots`, saved under one name or several. Equal tensors stay tied."""
        present_names = [name for name, *_ in slots if name in self.remaining_tensors] or [
            slots[0][0]
        ]
        values = {
            name: self.pop_tensor(name, placeholder.dtype, tuple(placeholder.shape))
            for name in present_names
        }
        if isinstance(placeholder, nn.Parameter):
            values = {name: nn.Parameter(value, False) for name, value in values.items()}
        first_tensor = values[present_names[0]]
        for name, owner, key in slots:
            tensor = values.get(name, first_tensor)
            setattr(
                owner,
                key,
                first_tensor if tensor is first_tensor or tensor.equal(first_tensor) else tensor,
            )

    def _infer_qconfig(self) -> QConfig:
        """Return the closest QConfig. It reproduces the schemes, but not the quantized values."""
        if not self._configs:
            raise FormatError(f"{self.checkpoint.name} has no int8 layer. Use wb.load_model.")
        most_common_config = max(
            set(self._configs.values()), key=list(self._configs.values()).count
        )
        overrides = {
            name: config for name, config in self._configs.items() if config != most_common_config
        }
        return most_common_config.with_overrides(
            create_float_overrides(name for name in self._records if name not in self._configs)
            | overrides
        )


def _convert_to_qconfig(scheme: Scheme) -> QConfig:
    activations: Any = {"float": "float", "static": "static"}.get(scheme.input_mode, "dynamic")
    return QConfig(
        activations=activations,
        activation_granularity="tensor" if scheme.input_mode == "tensor" else "token",
        activation_symmetric=scheme.input_symmetric,
        activation_bits=scheme.input_bits,
        weight_granularity="group" if scheme.group_size else "channel",
        weight_symmetric=scheme.weight_symmetric,
        weight_bits=scheme.weight_bits,
        group_size=scheme.group_size or QConfig.group_size,
    )


def _map_to_saved_names(model: Any, names: Iterable[str]) -> dict[str, str]:
    """Map current tensor names to the saved `names`, which predate renames in transformers."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    conversions = get_model_conversion_mapping(model)
    renamings = [conversion for conversion in conversions if isinstance(conversion, WeightRenaming)]
    return {rename_source_key(name, renamings, [])[0]: name for name in names}
