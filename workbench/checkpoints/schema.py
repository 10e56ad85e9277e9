"""The keys of workbench.json, version 1, which docs/format.md specifies.

Every later release must read them. The tensors' keys are in layers/state_dict.py.
"""

import json
from dataclasses import dataclass
from typing import Any

import torch

from workbench.core.geometry import (
    ConvGeometry,
    ConvTransposeGeometry,
    EmbeddingBagGeometry,
    EmbeddingGeometry,
    Geometry,
    LinearGeometry,
)
from workbench.core.serialization import Schema, validate_json_value
from workbench.engines.layer_params import SCHEME_SCHEMA, Scheme
from workbench.quantization.qconfig import QConfig
from workbench.quantization.record import LayerRecord, QuantizationRecord

FLOAT_DTYPES = {
    name: getattr(torch, name) for name in ("float32", "float16", "bfloat16", "float64")
}

_MATRIX_KEYS = {
    "inputs": "in_channels",
    "outputs": "out_channels",
    "has_bias": "has_bias",
    "groups": "groups",
}
_WINDOW_KEYS = _MATRIX_KEYS | {
    "kernel": "kernel_size",
    "stride": "stride",
    "dilation": "dilation",
    "padding": "padding",
}
_EMBEDDING_KEYS = _MATRIX_KEYS | {"padding_index": "padding_index"}
GEOMETRY_SCHEMAS: dict[str, Schema[Any]] = {
    "linear": Schema(LinearGeometry, _MATRIX_KEYS | {"transposed": "is_transposed"}),
    "conv": Schema(ConvGeometry, _WINDOW_KEYS | {"padding_mode": "padding_mode"}),
    "conv-transpose": Schema(
        ConvTransposeGeometry, _WINDOW_KEYS | {"output_padding": "output_padding"}
    ),
    "embedding": Schema(EmbeddingGeometry, _EMBEDDING_KEYS),
    "embedding-bag": Schema(
        EmbeddingBagGeometry,
        _EMBEDDING_KEYS | {"mode": "mode", "include_last_offset": "include_last_offset"},
    ),
}
LAYER_RECORD_SCHEMA = Schema(
    LayerRecord,
    {
        "name": "name",
        "type": "type",
        "note": "note",
        "alpha": "alpha",
        "products": "mac_count",
        "normed_range": "batch_norm_range",
    },
)


def dump_geometry(geometry: Geometry) -> dict[str, Any]:
    return {"kind": geometry.kind, **GEOMETRY_SCHEMAS[geometry.kind].dump(geometry)}


@dataclass(frozen=True)
class Int8LayerEntry:
    geometry: dict[str, Any]  # from dump_geometry; loading only compares it with the skeleton's
    scheme: Scheme
    dtype: torch.dtype  # of the model's float tensors
    tied_to: str | None = None  # the layer whose tensors this one shares


@dataclass(frozen=True)
class Manifest:
    """The model's description in workbench.json. manifest.py adds the version and weights keys."""

    record: QuantizationRecord
    int8_layers: dict[str, Int8LayerEntry]
    aliases: dict[str, str]  # the name of a tied float tensor -> the name it is saved under
    adapter_kinds: dict[str, str]  # by module name
    transformers_description: dict[str, Any] | None


def _dump_int8_layer(entry: Int8LayerEntry) -> dict[str, Any]:
    return {
        "geometry": entry.geometry,
        "scheme": SCHEME_SCHEMA.dump(entry.scheme),
        "dtype": str(entry.dtype).removeprefix("torch."),
    } | ({} if entry.tied_to is None else {"tied_to": entry.tied_to})


def _load_int8_layer(saved: dict[str, Any]) -> Int8LayerEntry:
    scheme = SCHEME_SCHEMA.load(saved["scheme"])
    dtype = FLOAT_DTYPES[saved["dtype"]]
    return Int8LayerEntry(saved["geometry"], scheme, dtype, saved.get("tied_to"))


def dump_manifest(manifest: Manifest) -> dict[str, Any]:
    record = manifest.record
    return {
        "qconfig": json.loads(record.qconfig.to_json()),
        "layers": [LAYER_RECORD_SCHEMA.dump(layer) for layer in record.layers],
        "groups": record.groups,
        "split": record.split_names,
        "calibration_samples": record.calibration_sample_count,
        "int8": {name: _dump_int8_layer(entry) for name, entry in manifest.int8_layers.items()},
        "aliases": manifest.aliases,
        "adapters": manifest.adapter_kinds,
        "transformers": manifest.transformers_description,
    }


def load_manifest(saved: dict[str, Any]) -> Manifest:
    """Convert parsed JSON. A damaged file raises ValueError, LookupError or TypeError."""
    record = QuantizationRecord(
        QConfig.from_json(json.dumps(saved["qconfig"])),
        tuple(map(LAYER_RECORD_SCHEMA.load, validate_json_value(list, saved["layers"]))),
        validate_json_value(tuple[tuple[str, ...], ...], saved["groups"]),
        validate_json_value(tuple[str, ...], saved["split"]),
        validate_json_value(int | None, saved["calibration_samples"]),
    )
    int8_layers = validate_json_value(dict, saved["int8"])
    return Manifest(
        record,
        {name: _load_int8_layer(entry) for name, entry in int8_layers.items()},
        saved["aliases"],
        saved.get("adapters", {}),
        saved.get("transformers"),
    )
