"""The rules that decide each layer's precision, and the reasons that they give."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import pytest
import torch
from torch import nn
from torch.nn import functional

import workbench as wb
from tests.support import FunctionModule, compute_sqnr_db, get_int8_layers
from workbench.quantization import policy
from workbench.quantization.calibration import Calibrator
from workbench.quantization.prepared_model import PreparedModel

ALL_RULES = (*policy.STRUCTURE_RULES, *policy.STATISTICS_RULES)


class BaseTunerLayer(nn.Sequential):
    """A mock of peft's base class, which the policy recognizes by name."""


class LinearRelu(nn.Linear):
    def forward(self, x):
        return super().forward(x).relu()


class LanguageModel(nn.Sequential):
    def get_output_embeddings(self):
        return self[-1]


def build_linear():
    return nn.Sequential(nn.Linear(8, 8))


def build_conv():
    return nn.Sequential(nn.Conv2d(8, 8, 1))


def build_depthwise_conv():
    return nn.Conv2d(8, 8, 3, padding=1, groups=8)


def build_tied_language_model():
    model = LanguageModel(nn.Embedding(8, 8), nn.Linear(8, 8))
    model[1].weight = model[0].weight
    return model


def build_function_model(function):
    return FunctionModule(function, **{"0": nn.Conv2d(8, 8, 1), "1": nn.Conv2d(8, 8, 1)})


def create_image_batches(side=8):
    return [torch.randn(2, 8, side, side)]


@dataclass(frozen=True)
class RuleCase:
    """A model in which `rule` changes the plan of the layer `layer_name`."""

    rule: policy.Rule
    build_model: Callable[[], nn.Module]
    expected_mode: str | None  # the scheme's input_mode, or None for a float layer
    expected_reason: str
    expected_note: str = ""
    layer_name: str = "0"
    qconfig_changes: dict[str, Any] = field(default_factory=dict)
    create_calibration: Callable[[], Any] = lambda: None


RULE_CASES = [
    RuleCase(
        policy.keep_unknown_layer_in_float,
        lambda: nn.Sequential(nn.Conv3d(2, 2, 2)),
        None,
        "no int8 form",
    ),
    RuleCase(
        policy.keep_disabled_layer_in_float,
        build_linear,
        None,
        "the qconfig keeps it in float",
        qconfig_changes={"overrides": {"0": "float"}},
    ),
    RuleCase(
        policy.keep_adapter_in_float,
        lambda: BaseTunerLayer(nn.Linear(8, 8)),
        None,
        "part of an adapter",
    ),
    RuleCase(
        policy.keep_customized_layer_in_float,
        lambda: nn.Sequential(LinearRelu(8, 8)),
        None,
        "LinearRelu has its own forward",
    ),
    RuleCase(
        policy.keep_output_head_in_float,
        build_tied_language_model,
        None,
        "output head",
        layer_name="1",
    ),
    RuleCase(
        policy.keep_tied_embedding_in_float,
        build_tied_language_model,
        None,
        "shares its weight with '1'",
    ),
    RuleCase(
        policy.plan_narrow_grouped_conv,
        lambda: nn.Sequential(build_depthwise_conv()),
        None,
        "too narrow",
    ),
    RuleCase(
        policy.plan_narrow_grouped_conv,
        lambda: nn.Sequential(build_depthwise_conv(), nn.Linear(8, 8)),
        "row",
        "no convolution follows",
        create_calibration=create_image_batches,
    ),
    RuleCase(
        policy.plan_embedding,
        lambda: nn.Sequential(nn.Embedding(9, 64)),
        "float",
        "input is indices",
    ),
    RuleCase(
        policy.plan_embedding,
        lambda: nn.Sequential(nn.Embedding(9, 65)),
        "float",
        "outliers tend to have one sign",
    ),
    RuleCase(
        policy.make_linear_layer_dynamic,
        build_linear,
        "row",
        "a scale for each token is more accurate",
        create_calibration=create_image_batches,
    ),
    RuleCase(
        policy.disable_unfused_conv_smoothing,
        build_conv,
        "static",
        "smoothing would cost the target",
        qconfig_changes={"target": "onnx"},
        create_calibration=create_image_batches,
    ),
    RuleCase(
        policy.keep_directly_read_weight_in_float,
        lambda: build_function_model(
            lambda model, x: functional.conv2d(x, model.get_submodule("0").weight)
        ),
        None,
        "reads its weight directly",
        create_calibration=create_image_batches,
    ),
    RuleCase(policy.make_uncalibrated_layer_dynamic, build_conv, "row", "range is unknown"),
    RuleCase(
        policy.make_uncalibrated_layer_dynamic,
        lambda: build_function_model(lambda model, x: model.get_submodule("1")(x)),
        "row",
        "range is unknown",
        expected_note="no calibration batch reached it",
        create_calibration=create_image_batches,
    ),
    RuleCase(
        policy.make_single_position_conv_dynamic,
        build_conv,
        "row",
        "over one position",
        create_calibration=lambda: create_image_batches(side=1),
    ),
    RuleCase(
        policy.make_repeated_conv_dynamic,
        lambda: build_function_model(
            lambda model, x: [model.get_submodule("0")(gain * x) for gain in (1, 9)]
        ),
        "row",
        "one range would have to cover",
        create_calibration=create_image_batches,
    ),
    RuleCase(
        policy.note_missing_sample_rows,
        build_linear,
        "row",
        "a scale for each token is more accurate",  # the rule adds only a note
        expected_note="act_scales hold no rows",
        create_calibration=lambda: {"0": torch.ones(8)},
    ),
    RuleCase(
        policy.use_per_tensor_scale_for_target,
        build_linear,
        "tensor",
        "the target has no scale for each token",
        qconfig_changes={"target": "onnx"},
    ),
    RuleCase(
        policy.enable_dynamic_fallback,
        build_conv,
        "static",
        "must not be clipped",
        create_calibration=create_image_batches,
    ),
]
parametrize_rule_cases = pytest.mark.parametrize(
    "case", RULE_CASES, ids=lambda case: case.rule.__name__
)


def prepare_model(case):
    return PreparedModel(case.build_model(), wb.QConfig.preset("auto", **case.qconfig_changes))


def compute_plan(case):
    prepared = prepare_model(case)
    stats = Calibrator(prepared).collect_stats(case.create_calibration())
    return prepared.plan_layers(stats)[case.layer_name]


def get_decision(plan):
    return plan.is_float, plan.scheme, plan.config, plan.notes


def test_every_rule_has_a_case():
    assert {case.rule for case in RULE_CASES} == set(ALL_RULES)


@parametrize_rule_cases
def test_rule_sets_precision_and_reason(case):
    plan = compute_plan(case)
    assert (None if plan.is_float else plan.scheme.input_mode) == case.expected_mode
    assert case.expected_reason in plan.reason
    assert len(plan.notes) == bool(case.expected_note)
    assert all(case.expected_note in note for note in plan.notes)


@parametrize_rule_cases
def test_rule_changes_the_plan(case, monkeypatch):
    changed_names = []

    def record_change(plan, context):
        new_plan = case.rule(plan, context)
        if get_decision(new_plan) != get_decision(plan):
            changed_names.append(plan.name)
        return new_plan

    for name in "STRUCTURE_RULES", "STATISTICS_RULES":
        rules = [record_change if rule is case.rule else rule for rule in getattr(policy, name)]
        monkeypatch.setattr(policy, name, rules)
    compute_plan(case)
    assert case.layer_name in changed_names


@parametrize_rule_cases
def test_calibration_leaves_initial_plans_unchanged(case):
    prepared = prepare_model(case)
    expected = {name: replace(plan) for name, plan in prepared.initial_plans.items()}
    prepared.plan_layers(Calibrator(prepared).collect_stats(case.create_calibration()))
    assert prepared.initial_plans == expected


def test_auto_plans_depthwise_convolution_by_next_layer():
    first, second, last = (nn.Conv2d(8, 8, 3, groups=8) for _ in range(3))
    model = nn.Sequential(first, nn.Conv2d(8, 8, 1), second, nn.Linear(8, 8), last)
    q = wb.quantize(model, calibration=[torch.randn(4, 8, 12, 12)])
    modes = [layer.scheme.input_mode for layer in get_int8_layers(q).values()]
    assert modes == ["static", "static", "row", "row"]
    assert "too narrow" in wb.summary(q).in_float["4"]
    assert len(get_int8_layers(wb.quantize(model, "dynamic"))) == 5


def test_auto_gives_only_wide_embeddings_a_zero_point():
    narrow, wide = (wb.quantize(nn.Embedding(9, width)).state_dict() for width in (64, 65))
    assert set(wide) - set(narrow) == {"weight_zero_point"}


@pytest.mark.parametrize("call_order", [("dense", "depthwise"), ("depthwise", "dense")], ids=str)
def test_static_and_dynamic_siblings_reload_with_bitwise_equal_output(call_order, tmp_path):
    def forward(module, x):
        outputs = {name: module.get_submodule(name)(x) for name in call_order}
        return outputs["dense"] + module.linear(outputs["depthwise"])

    model = FunctionModule(
        forward,
        dense=nn.Conv2d(8, 8, 3, padding=1),
        depthwise=build_depthwise_conv(),
        linear=nn.Linear(8, 8),
    )
    x = torch.randn(4, 8, 8, 8)
    q = wb.quantize(model, calibration=[x])
    assert wb.summary(q).groups == (call_order,)
    assert (q.dense.scheme.input_mode, q.depthwise.scheme.input_mode) == ("static", "row")
    assert compute_sqnr_db(model(x), q(x)) > 30
    wb.save(q, tmp_path)
    loaded = wb.load(tmp_path, model)
    assert loaded(x).equal(q(x))
    torch.testing.assert_close(loaded.state_dict(), q.state_dict(), rtol=0, atol=0)
