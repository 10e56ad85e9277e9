"""Reads compressed-tensors checkpoints, as llm-compressor writes them."""

import re
from typing import Any

import torch
from torch import Tensor, nn

from workbench.checkpoints.adapters import ReorderedLinear
from workbench.checkpoints.checkpoint_importer import CheckpointImporter
from workbench.checkpoints.source import CONFIG_NAME, Checkpoint
from workbench.core.error_formatting import summarize_error
from workbench.core.errors import FormatError
from workbench.core.qparams import QParams
from workbench.engines.interface import Engine
from workbench.engines.layer_params import InputMode, QuantizedLayerParams, Scheme

QUANT_METHOD = "compressed-tensors"
INT_FORMAT, PACKED_FORMAT = "int-quantized", "pack-quantized"
SUPPORTED_FORMATS = (INT_FORMAT, "naive-quantized", PACKED_FORMAT, "mixed-precision")
UINT8_OFFSET = 128  # the format's quantized inputs are int8; the engines' are uint8
REORDERED_NOTE = "its inputs are gathered into the order of its weight groups at each call"


def get_quantization_settings(config: dict[str, Any]) -> Any:
    """Return the quantization section of `config`, for any quant_method, or None."""
    return config.get("quantization_config") or config.get("compression_config")


def is_compressed_tensors(config: dict[str, Any]) -> bool:
    settings = get_quantization_settings(config)
    return isinstance(settings, dict) and settings.get("quant_method") == QUANT_METHOD


def make_unsupported_error(checkpoint: Checkpoint, feature: str) -> FormatError:
    return FormatError(
        f"{checkpoint.name} uses {feature}, which is not supported. wb.load reads SmoothQuant's "
        "int8 OPT, and compressed-tensors' integer schemes, such as W8A8, W8A16 and W4A16. Use one "
        "of those, or quantize the float model with wb.quantize."
    )


def _parse_config_groups(checkpoint: Checkpoint) -> dict[str, Any]:
    from compressed_tensors.quantization import QuantizationScheme, preset_name_to_scheme

    settings = get_quantization_settings(checkpoint.config)
    for key in ("kv_cache_scheme", "sparsity_config", "moe_sparsity_config", "transform_config"):
        # A dense sparsity config only reports how many weights happen to be zero.
        if (value := settings.get(key)) and not (key == "sparsity_config" and _is_dense(value)):
            raise make_unsupported_error(checkpoint, f"a {key}")
    groups_by_target = {}
    try:
        for name, group in settings["config_groups"].items():
            if isinstance(group, list):
                group = preset_name_to_scheme(name, group).model_dump()
            # compressed-tensors rejects actorder="group"; weight_g_idx identifies it anyway.
            weights = group.get("weights") and {**group["weights"], "actorder": None}
            storage_format = group.get("format") or settings.get("format")
            scheme = QuantizationScheme.model_validate(
                {**group, "weights": weights, "format": None}
            )
            _check_group(checkpoint, scheme, storage_format)
            for target in scheme.targets:
                re.compile(target.removeprefix("re:") if target.startswith("re:") else "")
                groups_by_target[target] = scheme
    except FormatError:
        raise
    except (LookupError, AttributeError, TypeError, ValueError, re.error) as error:
        raise FormatError(
            f"The quantization_config in the {CONFIG_NAME} of {checkpoint.name} cannot be read "
            f"({summarize_error(error)}). Copy it again, or upgrade compressed-tensors."
        ) from error
    if (status := settings.get("quantization_status")) not in ("compressed", "frozen"):
        raise make_unsupported_error(checkpoint, f"the quantization_status {status!r}")
    return groups_by_target


def _is_dense(sparsity: Any) -> bool:
    return isinstance(sparsity, dict) and sparsity.get("format") == "dense"


def _check_group(checkpoint: Checkpoint, group: Any, storage_format: str) -> None:
    weights, inputs = group.weights, group.input_activations

    def require_support(condition: bool, feature: str) -> None:
        if not condition:
            raise make_unsupported_error(checkpoint, feature)

    require_support(weights is not None, "quantized activations with float weights")
    require_support(group.output_activations is None, "output_activations")
    for operand_name, args in (("weights", weights), ("activations", inputs)):
        if args is not None:
            require_support(args.type == "int", f"{args.num_bits}-bit {args.type} {operand_name}")
    require_support(2 <= weights.num_bits <= 8, f"{weights.num_bits}-bit weights")
    require_support(not weights.dynamic, "dynamic weights")
    require_support(
        weights.strategy in ("tensor", "channel", "group"), f"weights by {weights.strategy}"
    )
    if weights.strategy == "group":
        require_support(inputs is None, "groups of weights together with quantized activations")
        require_support(weights.group_size % 16 == 0, f"a group_size of {weights.group_size}")
    if inputs is not None:
        require_support(inputs.num_bits == 8, f"{inputs.num_bits}-bit activations")
        require_support(inputs.strategy in ("tensor", "token"), f"activations by {inputs.strategy}")
    require_support(storage_format in SUPPORTED_FORMATS, f"the format {storage_format!r}")


def _convert_to_scheme(group: Any) -> Scheme:
    weights, inputs = group.weights, group.input_activations
    mode: InputMode = "float"
    if inputs is not None:
        mode = "static" if not inputs.dynamic else "row" if inputs.strategy == "token" else "tensor"
    return Scheme(
        weight_bits=weights.num_bits,
        weight_symmetric=weights.symmetric,
        group_size=weights.group_size if weights.strategy == "group" else None,
        input_mode=mode,
        input_symmetric=inputs is not None and inputs.symmetric,
    )


def read_model(checkpoint: Checkpoint, skeleton: nn.Module | None, engine: Engine) -> nn.Module:
    from compressed_tensors.utils import match_targets

    groups = _parse_config_groups(checkpoint)
    architectures = checkpoint.config.get("architectures")
    model_class = str(architectures[0]) if isinstance(architectures, list) and architectures else ""
    importer = CheckpointImporter(checkpoint, model_class, skeleton, engine)
    for name, module in list(importer.model.named_modules()):
        # Decide by the tensors: `ignore` may list modules that transformers has since renamed.
        if (key := _find_quantized_key(importer, name)) is None:
            continue
        saved_name = importer.saved_names[key].rpartition(".")[0]
        targets = match_targets(name, module, groups) + match_targets(saved_name, module, groups)
        if not targets:
            raise importer.make_tensor_error(
                key, "is quantized, but no config group targets its layer"
            )
        group = groups[targets[0]]
        has_standard_forward = type(module).forward in (nn.Linear.forward, nn.Embedding.forward)
        if not has_standard_forward or (
            isinstance(module, nn.Embedding) and group.input_activations
        ):
            raise make_unsupported_error(
                checkpoint, f"a quantized {type(module).__name__}, {name!r}"
            )
        _read_layer(importer, name, module, group)
    return importer.finalize_model()


def _find_quantized_key(importer: CheckpointImporter, name: str) -> str | None:
    weight = importer.remaining_tensors.get(f"{name}.weight")
    if weight is not None and weight.dtype == torch.int8:
        return f"{name}.weight"
    keys = (f"{name}.weight_packed", f"{name}.weight_scale")
    return next((key for key in keys if key in importer.remaining_tensors), None)


def _read_layer(importer: CheckpointImporter, name: str, module: Any, group: Any) -> None:
    scheme, (n, k) = _convert_to_scheme(group), module.weight.shape
    if k % (group_size := scheme.group_size or k):
        raise make_unsupported_error(
            importer.checkpoint, f"groups of {group_size} in the {k} inputs of {name!r}"
        )
    shapes = [(1,), (), (1, 1)] if group.weights.strategy == "tensor" else [(n, k // group_size)]
    quantized_weight = _read_quantized_weight(importer, name, scheme, n, k)
    scale = importer.pop_finite_tensor(f"{name}.weight_scale", *shapes).expand(n, k // group_size)
    weight_zero_point = _read_zero_point(
        importer, f"{name}.weight_zero_point", scheme.weight_symmetric, shapes, scheme
    )
    fields: dict[str, Any] = {}
    if getattr(module, "bias", None) is not None:
        fields["bias"] = importer.pop_finite_tensor(f"{name}.bias", (n,))
    if scheme.input_mode == "static":
        input_scale = importer.pop_finite_tensor(
            f"{name}.input_scale", (), (1,), require_positive=True
        )
        signed_zero_point = _read_zero_point(
            importer, f"{name}.input_zero_point", scheme.input_symmetric, [(), (1,)]
        )
        input_zero_point = torch.tensor(
            UINT8_OFFSET + (0.0 if signed_zero_point is None else int(signed_zero_point))
        ).float()
        fields["input_qparams"] = QParams(input_scale, input_zero_point, 0, scheme.input_max)
    note = ""
    if (order := _read_column_order(importer, name, k, group_size)) is not None:
        if not isinstance(module, nn.Linear):
            raise make_unsupported_error(
                importer.checkpoint, f"a weight_g_idx in the embedding {name!r}"
            )
        importer.model.set_submodule(name, ReorderedLinear(module))
        importer.remaining_tensors[f"{name}.order"] = order
        name, quantized_weight, note = f"{name}.layer", quantized_weight[:, order], REORDERED_NOTE
    weight_zero_point = None if weight_zero_point is None else weight_zero_point.expand_as(scale)
    importer.replace_layer(
        name,
        scheme,
        QuantizedLayerParams(
            quantized_weight=quantized_weight,
            weight_scale=scale,
            weight_zero_point=weight_zero_point,
            **fields,
        ),
        note,
    )


def _pop_packed_tensor(
    importer: CheckpointImporter, key: str, bits: int, shape: tuple[int, ...], axis: int
) -> Tensor:
    from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32

    packed_shape = list(shape)
    packed_shape[axis] = -(-shape[axis] * bits // 32)
    words = importer.pop_tensor(key, torch.int32, tuple(packed_shape))
    return unpack_from_int32(words, bits, torch.Size(shape), 1 if axis else 0)


def _read_quantized_weight(
    importer: CheckpointImporter, name: str, scheme: Scheme, n: int, k: int
) -> Tensor:
    if (
        f"{name}.weight_packed" in importer.remaining_tensors
        or f"{name}.weight_shape" in importer.remaining_tensors
    ):
        key = f"{name}.weight_shape"
        is_int64 = (
            key not in importer.remaining_tensors
            or importer.remaining_tensors[key].dtype != torch.int32
        )
        shape = importer.pop_tensor(key, torch.int64 if is_int64 else torch.int32, (2,)).tolist()
        if shape != [n, k]:
            raise importer.make_tensor_error(key, f"is {shape}, but the layer's shape is {[n, k]}")
        return _pop_packed_tensor(importer, f"{name}.weight_packed", scheme.weight_bits, (n, k), 1)
    quantized_weight, magnitude_limit = (
        importer.pop_tensor(f"{name}.weight", torch.int8, (n, k)),
        2 ** (scheme.weight_bits - 1),
    )
    if (
        not -magnitude_limit
        <= int(quantized_weight.min())
        <= int(quantized_weight.max())
        < magnitude_limit
    ):
        raise importer.make_tensor_error(
            f"{name}.weight", f"has values that do not fit {scheme.weight_bits} bits"
        )
    return quantized_weight


def _read_zero_point(
    importer: CheckpointImporter,
    key: str,
    is_symmetric: bool,
    shapes: list[Any],
    scheme: Scheme | None = None,
) -> Tensor | None:
    if is_symmetric and key not in importer.remaining_tensors:
        return None
    if (
        scheme
        and key in importer.remaining_tensors
        and importer.remaining_tensors[key].dtype == torch.int32
        and len(shapes) == 1
    ):
        zero_point = _pop_packed_tensor(importer, key, scheme.weight_bits, shapes[0], 0)
    else:
        zero_point = importer.pop_tensor(key, torch.int8, *shapes)
    if is_symmetric and zero_point.any():  # older releases saved zeros
        raise importer.make_tensor_error(key, "is not zero, though the scheme is symmetric")
    return None if is_symmetric else zero_point


def _read_column_order(
    importer: CheckpointImporter, name: str, k: int, group_size: int
) -> Tensor | None:
    """Return the permutation that sorts columns by group, or None if they are already sorted."""
    if (key := f"{name}.weight_g_idx") not in importer.remaining_tensors:
        return None
    group_indices = importer.pop_tensor(key, torch.int32, (k,))
    if (group_indices == -1).any():
        return None
    sorted_indices, order = group_indices.sort(stable=True)
    if not sorted_indices.equal(torch.arange(k, dtype=torch.int32) // group_size):
        raise importer.make_tensor_error(
            key, f"does not put {group_size} columns in each of {k // group_size} groups"
        )
    return None if sorted_indices.equal(group_indices) else order
