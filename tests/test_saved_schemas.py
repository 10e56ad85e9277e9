"""Saved files and exported programs store these names, so no refactoring may change them."""

import json
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

import workbench as wb
from workbench.core.serialization import Schema
from workbench.engines.cpu import library
from workbench.engines.cuda.layout import parse_spec

OP_SCHEMAS = Path(__file__).with_name("op_schemas.txt").read_text().splitlines()
VERSION_1_MANIFEST = Path(__file__).parent / "checkpoints/version-1/workbench.json"
VERSION_1_RUN = {
    "model": "text encoder",
    "qconfig": "auto",
    "engine": "avx2",
    "sqnr_db": float("inf"),
    "megabytes": 23.1,
    "speedup": 2.5,
    "code": "q = wb.quantize(model)",
    "time": "2026-12-01T10:00:00.000+00:00",
    "id": "0123456789ab",
}
VERSION_1_CUDA_SPEC = (
    '{"version": 1, "scheme": {"weight_bits": 8, "weight_symmetric": true, "group_size": null, '
    '"input_mode": "row", "input_bits": 8, "input_symmetric": false}, '
    '"outputs": 16, "width": 4, "taps": 9, "groups": 2, "channels": 8}'
)


@pytest.mark.parametrize("expected", OP_SCHEMAS, ids=lambda schema: schema.partition("(")[0])
def test_exported_operator_keeps_its_schema(expected):
    namespace, name = expected.partition("(")[0].split("::")
    if namespace == "workbench" and library.OPS is None:
        pytest.skip(library.LOAD_FAILURE_REASON)
    assert str(getattr(getattr(torch.ops, namespace), name).default._schema) == expected


def test_qconfig_keeps_version_1_keys():
    saved = json.loads(VERSION_1_MANIFEST.read_text())["qconfig"]
    assert json.loads(wb.QConfig.from_json(json.dumps(saved)).to_json()) == saved


def test_version_1_run_opens(tmp_path, monkeypatch):
    monkeypatch.setenv("WORKBENCH_RUNS", str(tmp_path))
    (tmp_path / "run.json").write_text(json.dumps({"version": 1, "run": VERSION_1_RUN}))
    (run,) = wb.runs().runs
    assert {key: getattr(run, key) for key in VERSION_1_RUN} == VERSION_1_RUN


def test_version_1_cuda_spec_keeps_its_keys():
    expected = json.loads(VERSION_1_CUDA_SPEC)
    expected["scheme"]["dynamic_fallback"] = False
    assert json.loads(parse_spec(VERSION_1_CUDA_SPEC).text) == expected


@dataclass
class Size:
    row_count: int
    column_count: int = 1


def test_schema_saves_keys_not_field_names():
    schema = Schema(Size, {"rows": "row_count", "columns": "column_count"})
    assert schema.dump(Size(2, 3)) == {"rows": 2, "columns": 3}
    assert schema.load({"rows": 2}) == Size(2, 1)


def test_schema_rejects_field_without_key():
    with pytest.raises(TypeError, match="column_count"):
        Schema(Size, {"rows": "row_count"})


def test_strict_schema_rejects_unknown_key():
    schema = Schema(Size, {"rows": "row_count", "columns": "column_count"}, is_strict=True)
    with pytest.raises(ValueError, match="depth"):
        schema.load({"rows": 2, "depth": 3})
