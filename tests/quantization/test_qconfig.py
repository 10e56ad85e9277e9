import dataclasses

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import workbench as wb
from tests.zoo import AllLayersModel
from workbench.quantization.qconfig import PRESETS

settings = st.sampled_from([*PRESETS, "float", {"weight_bits": 5}, wb.QConfig(alpha=0.3)])
keys = st.one_of(st.text(), st.sampled_from([nn.Linear, nn.LSTM]))


@given(st.sampled_from(list(PRESETS)), st.dictionaries(keys, settings, max_size=3))
def test_json_round_trip_preserves_qconfig(preset, overrides):
    qconfig = wb.QConfig.preset(preset, overrides=overrides)
    restored = wb.QConfig.from_json(qconfig.to_json())
    assert (restored, hash(restored)) == (qconfig, hash(qconfig))


def test_qconfig_is_immutable():
    with pytest.raises(dataclasses.FrozenInstanceError):
        wb.QConfig().alpha = 0.5


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight_bits": 9}, "weight_bits must be from 2 to 8"),
        ({"alpha": 1.5}, "alpha must be"),
        ({"observer": "entropy"}, "observer must be one of"),
        ({"group_size": 24}, "multiple of 16"),
        ({"weight_granularity": "group"}, "need activations='float'"),
        ({"target": "gpu"}, "target must be"),
        ({"overrides": {"a": {"bits": 4}}}, r"Unknown qconfig fields \['bits'\]"),
        ({"overrides": {"a": {"target": "avx2"}}}, "cannot be set for one layer"),
        ({"overrides": ["a"]}, "overrides must map"),
    ],
)
def test_invalid_field_values_are_rejected(changes, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.QConfig(**changes)


@pytest.mark.parametrize("text", ["", "[]", '{"overrides": [3]}', '{"colour": 1}'])
def test_invalid_json_is_rejected(text):
    with pytest.raises(wb.WorkbenchError):
        wb.QConfig.from_json(text)


def test_overrides_match_name_ancestor_and_type_in_order():
    overrides = {
        nn.Conv2d: "weight-only",
        "image.2": "float",
        "attention": {"weight_bits": 6},
        "*.k_proj": {"weight_bits": 5},
        nn.LSTM: "int4",
    }
    summary = wb.summary(wb.quantize(AllLayersModel(), wb.QConfig(overrides=overrides)))
    expected = {
        "image.0": "int8 weights",
        "image.2": "float",
        "attention.q_proj": "W6A8 dynamic",
        "attention.k_proj": "W5A8 dynamic",
        "lstm.hh_l0": "int4 weights",
        "out": "W8A8 dynamic",
    }
    assert {layer.name: layer.precision for layer in summary.layers}.items() >= expected.items()
