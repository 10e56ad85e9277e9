"""A graph is invalidated by changes to the state that it read, and never hides a side effect."""

import random
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import workbench as wb
from tests.support import FunctionModule, build_mlp, compute_sqnr_db
from workbench.graph.fusion import trace_and_fuse
from workbench.runtime import backend
from workbench.runtime.dispatcher import MAX_STATE_COUNT
from workbench.runtime.plan import ExecutionPlan

GLOBAL_SETTINGS = {"gain": 1.0}
unfused_warning = pytest.warns(wb.WorkbenchWarning, match="runs this call unfused")


def quantize_function(function, **attributes):
    return wb.quantize(FunctionModule(function, linear=nn.Linear(32, 32), **attributes))


class ScaledModel(nn.Module):
    class_gain = 1.0

    def __init__(self):
        super().__init__()
        self.linear, self.activation, self.dropout = nn.Linear(32, 32), nn.ReLU(), nn.Dropout()
        self.norm, self.tail = nn.LayerNorm(32), nn.Sequential()
        self.gain, self.gains, self.flags = 1.0, [{"value": 1.0}], set()
        self.options, self.array = SimpleNamespace(gain=1.0), np.ones(1)
        self.offset, self.function = torch.zeros(32), torch.positive

    def forward(self, x):
        gain = self.gain * self.gains[0]["value"] * self.options.gain * float(self.array[0])
        gain *= self.class_gain * GLOBAL_SETTINGS["gain"] * getattr(self, "added_later", 1)
        y = self.dropout(self.activation(self.norm(self.linear(x)))) + self.offset
        return self.tail(self.function(y * (-gain if "negate" in self.flags else gain)))


CHANGES = {
    "attribute": lambda q, patch: setattr(q, "gain", 3.0),
    "new attribute": lambda q, patch: setattr(q, "added_later", 3.0),
    "nested container": lambda q, patch: q.gains[0].update(value=3.0),
    "set": lambda q, patch: q.flags.add("negate"),
    "namespace": lambda q, patch: setattr(q.options, "gain", 3.0),
    "array": lambda q, patch: q.array.fill(3),
    "unregistered tensor": lambda q, patch: setattr(q, "offset", torch.ones(32)),
    "unregistered tensor in place": lambda q, patch: q.offset.add_(1),
    "parameter data": lambda q, patch: setattr(q.norm.bias, "data", torch.ones(32)),
    "function": lambda q, patch: setattr(q, "function", torch.neg),
    "child attribute": lambda q, patch: setattr(q.norm, "eps", 9.0),
    "child": lambda q, patch: setattr(q, "activation", nn.Tanh()),
    "appended child": lambda q, patch: q.tail.append(nn.Sigmoid()),
    "child forward": lambda q, patch: setattr(q.activation, "forward", torch.sin),
    "child training flag": lambda q, patch: q.dropout.train(),
    "hook": lambda q, patch: q.norm.register_forward_hook(lambda _, args, output: -output),
    "pre-hook": lambda q, patch: q.linear.register_forward_pre_hook(lambda _, args: -args[0]),
    "class attribute": lambda q, patch: patch.setattr(ScaledModel, "class_gain", 3.0),
    "global": lambda q, patch: patch.setitem(GLOBAL_SETTINGS, "gain", 3.0),
}


def call_seeded(model, x):
    torch.manual_seed(1)
    return model(x)


@pytest.mark.parametrize("change", CHANGES)
def test_fused_output_tracks_state_change(change, monkeypatch):
    q, x = wb.quantize(ScaledModel()), torch.randn(4, 32)
    fused = wb.fuse(q)
    original_output = [fused(x), fused(x)][1]
    CHANGES[change](q, monkeypatch)
    expected = call_seeded(q, x)
    assert compute_sqnr_db(expected, original_output) < 10
    assert all(compute_sqnr_db(expected, call_seeded(fused, x)) > 60 for _ in range(2))
    assert not fused.report().fallbacks


def test_fused_output_tracks_closure_and_removed_hook():
    gain, q, x = 2.0, wb.quantize(build_mlp()), torch.randn(4, 32)
    fused, original_output = wb.fuse(q), q(x)
    with q.register_forward_hook(lambda _, args, output: gain * output):
        assert compute_sqnr_db(2 * original_output, fused(x)) > 60
        gain = 5.0
        assert compute_sqnr_db(5 * original_output, fused(x)) > 60
    assert compute_sqnr_db(original_output, fused(x)) > 60


def test_restored_state_reuses_cached_plans():
    fused, x = wb.fuse(wb.quantize(ScaledModel())), torch.randn(4, 32)
    state_plans = []
    for gain in 1.0, 2.0, 1.0:
        fused.gain = gain
        fused(x)
        state_plans.append(fused._dispatcher.latest)
    assert state_plans[0] is state_plans[2] is not state_plans[1]


@pytest.mark.slow
def test_volatile_attribute_disables_tracing():
    q, x = wb.quantize(ScaledModel()), torch.randn(4, 32)
    fused = wb.fuse(q)
    for step in range(1, 3 * MAX_STATE_COUNT):
        q.gain = float(step)
        assert compute_sqnr_db(q(x), fused(x)) > 60
    assert fused.report().fallbacks == ("the model's attributes keep changing",)


def count_in_attribute(module, x):
    module.count += 1
    return module.linear(x) * module.count


def count_in_list(module, x):
    module.calls.append(None)
    return module.linear(x) * len(module.calls)


def accumulate_through_data(module, x):
    module.total.data += x.sum(0)
    return module.linear(x) + module.total


STATEFUL_FUNCTIONS = {
    "attribute": count_in_attribute,
    "list": count_in_list,
    "data": accumulate_through_data,
    "buffer": lambda module, x: module.linear(x) + module.total.add_(1),
    "batch norm": lambda module, x: (
        module.norm.train()(module.linear(x)) + module.norm.running_mean
    ),
    "hook": lambda module, x: module.calls.append(y := module.linear(x)) or y,
}


@pytest.mark.parametrize("kind", STATEFUL_FUNCTIONS)
def test_state_advances_once_for_each_call(kind):
    state = {"count": 0, "calls": [], "total": nn.Buffer(torch.zeros(32))}
    model = FunctionModule(
        STATEFUL_FUNCTIONS[kind], linear=nn.Linear(32, 32), norm=nn.BatchNorm1d(32), **state
    )
    q, fused = wb.quantize(model), wb.fuse(wb.quantize(model))
    with unfused_warning:
        assert all(q(x).equal(fused(x)) for x in map(torch.randn, [(4, 32), (4, 32), (2, 32)]))
    assert (fused.count, len(fused.calls)) == (q.count, len(q.calls))
    assert fused.total.equal(q.total)


@pytest.mark.parametrize(
    "draw_random",
    [
        lambda: random.random(),
        lambda: random.choice([1, 2, 3, 4]),
        lambda: np.random.rand(),
        lambda: np.random.default_rng(random.getrandbits(9)).normal(),
    ],
)
def test_python_random_numbers_are_not_constant_folded(draw_random):
    q = quantize_function(lambda module, x: module.linear(x) * draw_random())
    outputs, x = [], torch.randn(4, 32)
    with unfused_warning:
        for model in q, wb.fuse(q):
            random.seed(0)
            np.random.seed(0)
            outputs.append(torch.stack([model(x) for _ in range(3)]))
    assert outputs[0].equal(outputs[1])


def test_random_draws_in_another_thread_do_not_disable_fusion():
    def forward(module, x):
        (thread := threading.Thread(target=lambda: random.random() + np.random.rand())).start()
        thread.join()
        return module.linear(x)

    fused = wb.fuse(quantize_function(forward))
    fused(torch.randn(4, 32))
    assert (fused.report().traces, fused.report().fallbacks) == (1, ())


def test_buffer_item_is_not_constant_folded():
    q = quantize_function(
        lambda module, x: module.linear(x) * module.gain.item(), gain=nn.Buffer(torch.ones(()))
    )
    fused, x = wb.fuse(q), torch.randn(4, 32)
    with unfused_warning:
        fused(x)
    q.gain.fill_(3)
    assert fused(x).equal(q(x))


@pytest.mark.parametrize("is_aliased_first", [True, False])
def test_aliased_and_distinct_arguments_use_separate_graphs(is_aliased_first):
    q = quantize_function(lambda module, a, b: module.linear(a) * (1 if a is b else -1) + b)
    fused, (x, y) = wb.fuse(q), torch.randn(2, 4, 32)
    for other in (x, y, x, y) if is_aliased_first else (y, x, y, x):
        assert compute_sqnr_db(q(x, other), fused(x, other)) > 60
    assert fused.report().traces == 2


@pytest.mark.parametrize(
    "function",
    [
        lambda y: y.relu().clamp(min=1e-9).log(),
        lambda y: (y.relu() + 1e-12).rsqrt(),
        lambda y: y.tanh().clamp(-1 + 1e-6, 1 - 1e-6).atanh(),
        lambda y: y.clamp(max=40).relu(),
    ],
)
def test_small_clamp_or_epsilon_is_preserved(function):
    q = quantize_function(lambda module, x: function(module.linear(x)))
    fused = wb.fuse(q)
    fused(torch.randn(4, 32))
    x = 100 * torch.randn(4, 32)
    torch.testing.assert_close(fused(x), q(x), rtol=0.02, atol=0.02)
    assert not fused.report().fallbacks


def test_mismatched_graph_is_never_used(monkeypatch):
    run_plan = ExecutionPlan.run
    monkeypatch.setattr(ExecutionPlan, "run", lambda self, inputs: -run_plan(self, inputs))
    q, x = wb.quantize(build_mlp()), torch.randn(4, 32)
    fused = wb.fuse(q)
    with pytest.warns(wb.WorkbenchWarning, match="matches the unfused model to only -6 dB"):
        assert all(fused(x).equal(q(x)) for _ in range(5))
    assert "only -6 dB" in fused.report().fallbacks[0]


def test_backend_never_uses_mismatched_graph(monkeypatch):
    def trace_negated(function, *args, **options):
        return trace_and_fuse(lambda *xs: [-y for y in function(*xs)], *args, **options)

    monkeypatch.setattr(backend, "trace_and_fuse", trace_negated)
    torch.compiler.reset()
    q, x = wb.quantize(build_mlp()), torch.randn(4, 32)
    compiled = torch.compile(q, backend="workbench")
    with pytest.warns(wb.WorkbenchWarning, match="matches the unfused model to only -6 dB"):
        assert all(compiled(x).equal(q(x)) for _ in range(5))
    torch.compiler.reset()


def test_backend_advances_state_once_for_each_call():
    torch.compiler.reset()
    q = quantize_function(STATEFUL_FUNCTIONS["buffer"], total=nn.Buffer(torch.zeros(32)))
    compiled, x = torch.compile(q, backend="workbench"), torch.randn(4, 32)
    for call_count in 1, 2, 3:
        assert compute_sqnr_db(q.linear(x) + call_count, compiled(x)) > 60


@pytest.mark.parametrize("preset", ["auto", "static"])
def test_shared_tensor_preserves_channels_that_one_consumer_ignores(preset):
    def forward(module, x):
        shared = module.stem(x)
        return module.head(module.narrow(shared) + shared)

    layers = {name: nn.Conv2d(16, 16, 3, padding=1) for name in ("stem", "narrow", "head")}
    model, (x, *batches) = FunctionModule(forward, **layers), torch.randn(5, 4, 16, 12, 12)
    model.narrow.weight[:, 4:] *= 1e-4
    q = wb.quantize(model, preset, calibration=batches)
    fused = wb.fuse(q)
    assert compute_sqnr_db(model(x), fused(x)) > compute_sqnr_db(model(x), q(x)) - 2
    assert not fused.report().fallbacks


@pytest.mark.slow
def test_fused_output_tracks_active_lora_adapter():
    from peft import LoraConfig, get_peft_model

    def create_lora_config():
        return LoraConfig(r=4, lora_alpha=32, target_modules=["0", "2"], init_lora_weights=False)

    model, x = get_peft_model(build_mlp(), create_lora_config()).eval(), torch.randn(4, 32)
    model.add_adapter("second", create_lora_config())
    fused = wb.fuse(wb.quantize(model))
    for name in "default", "second", "default":
        model.set_adapter(name)
        fused.set_adapter(name)
        assert compute_sqnr_db(model(x), fused(x)) > 25
