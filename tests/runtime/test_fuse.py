"""wb.fuse and torch.compile, on complete models."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional

import workbench as wb
from tests.runtime import models
from tests.support import build_mlp, compute_sqnr_db, record_op_names
from tests.zoo import AllLayersModel, create_batch

pytestmark = pytest.mark.filterwarnings("error:wb.fuse runs this call unfused")


def create_token_batch(batch_size, length):
    ids = torch.randint(3, 60, (batch_size, length))
    mask = torch.arange(length) < torch.randint(1, length + 1, (batch_size, 1))
    return {"input_ids": ids, "attention_mask": mask.long()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build_model", "attention_op_name"),
    [
        (models.build_bert, "self_attention"),
        (lambda: models.build_bert(attn_implementation="eager"), "self_attention"),
        (models.build_mpnet, "self_attention"),
        (models.build_t5_encoder, "self_attention"),
        (models.build_gpt2, "attention"),
        (models.build_llama, "attention"),
    ],
)
def test_transformer_needs_two_traces_for_all_shapes(build_model, attention_op_name):
    q = wb.quantize(build_model(), calibration=[create_token_batch(8, 12)])
    fused = wb.fuse(q)
    for shape in [(5, 5), (1, 9), (2, 33), (16, 40), (1, 130), (3, 2)]:
        inputs = create_token_batch(*shape)
        expected, actual = q(**inputs), fused(**inputs)
        assert type(actual) is type(expected)
        assert compute_sqnr_db(expected[0], actual[0]) > 50
    report = fused.report()
    assert report.traces == 2
    assert report.fused[attention_op_name] == 2
    assert "linear" not in report.fused
    assert not {"layer_norm", "rsqrt", "softmax", "gelu", "silu", "tanh"} & set(report.unfused)


def test_returned_kv_cache_supports_decoding():
    q, ids = wb.quantize(models.build_gpt2()), torch.randint(60, (1, 6))
    cache = wb.fuse(q)(ids[:, :5]).past_key_values
    assert compute_sqnr_db(q(ids)[0][:, 5:], q(ids[:, 5:], past_key_values=cache)[0]) > 50


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["auto", "static", "dynamic"])
def test_convolutional_network_fuses_and_preserves_sqnr(compiled_engine, preset):
    model, calibration = models.FeatureNet(), [torch.randn(8, 3, 32, 32)]
    q = wb.quantize(model, preset, calibration=calibration, engine=compiled_engine.name)
    fused = wb.fuse(q)
    for shape in [(4, 3, 32, 32), (1, 3, 48, 20), (3, 3, 8, 64), (1, 3, 16, 16)]:
        x = torch.randn(shape)
        assert fused(x).is_contiguous()
        assert compute_sqnr_db(model(x), fused(x)) > compute_sqnr_db(model(x), q(x)) - 1
    assert (fused.report().traces, fused.report().unfused.keys() - {"max_pool2d"}) == (2, set())
    fused_nodes = [
        node
        for node in fused._dispatcher.latest.cache.traces[0].module.graph.nodes
        if "workbench" in str(node.target)
    ]
    float_count = sum(node.meta["val"].dtype == torch.float32 for node in fused_nodes[:-1])
    # A tensor with several consumers is uint8 only if `auto` has calibrated a convolution on it.
    assert float_count == {"auto": 1, "static": 3}.get(preset, len(fused_nodes) - 1)


def test_nan_propagates_through_quantized_intermediates():
    x = torch.randn(1, 3, 8, 8)
    fused = wb.fuse(wb.quantize(models.FeatureNet(), calibration=[x]))
    fused(x)
    x[0, 0, 0, 0] = torch.nan
    assert fused(x).isnan().all()


class Lambda(nn.Module):
    def __init__(self, function, conv=False):
        super().__init__()
        self.function = function
        self.a, self.b, self.c = (
            nn.Conv2d(16, 16, 1) if conv else nn.Linear(16, 16) for _ in range(3)
        )
        self.norm = nn.BatchNorm2d(16) if conv else nn.LayerNorm(16)

    def forward(self, x):
        return self.function(self, x)


def mutate_through_view(m, x):
    y = m.a(x)
    z = m.b(y)
    y[:, :3] *= 5
    return m.c(y) + z + y


def mutate_after_read(m, x):
    y = m.a(x)
    z = m.b(y)
    alias = y.view(y.shape)
    y.relu_()
    return m.c(z.relu()) + alias


def mutate_through_dropout(m, x):
    y = m.a(x)
    functional.dropout(y, training=False)[0].zero_()
    return m.b(y).add_(y)


def mutate_flattened_output(m, x):
    y = m.norm(m.a(x)).relu()
    y.view(len(y), -1)[:, 0] = 7
    return y


EDGE_CASES = [
    mutate_through_view,
    mutate_after_read,
    mutate_through_dropout,
    mutate_flattened_output,
    lambda m, x: m.norm(m.a(x)).relu().view(len(x), -1),
    lambda m, x: (y := m.a(x)) + y,
    lambda m, x: (y := m.a(x)) * y.sigmoid() * m.b(x),
    lambda m, x: m.b(y := m.a(x).relu()) + y,
    lambda m, x: torch.add(m.a(x), m.b(x), alpha=3),
    lambda m, x: m.a(x) + m.b(x) + m.c(x),
    lambda m, x: m.b(m.a(x) + x.mean(0, keepdim=True)),
    lambda m, x: m.b(x.mean(1, keepdim=True).expand_as(x)) + m.a(x[:1]),
    lambda m, x: m.b(m.a(y := m.norm(x)).relu()) + y,
    lambda m, x: m.b(m.a(x).clamp(-0.3, 0.5) * 2 + 1),
    lambda m, x: m.b(functional.leaky_relu(m.a(x), 3.0)),
    lambda m, x: m.b(functional.leaky_relu(m.a(x), -0.5).clamp(max=40)),
    lambda m, x: m.c(m.b(m.a(m.a(x)))),
    lambda m, x: torch.cat([m.a(x).relu(), m.b(x), x], 1).tanh(),
    lambda m, x: m.c(m.norm(y := m.a(x))) * m.b(y),
]


@pytest.mark.slow
@pytest.mark.parametrize("is_conv", [False, True])
@pytest.mark.parametrize("function", EDGE_CASES)
def test_edge_case_graph_matches_unfused_model(function, is_conv):
    x = torch.randn(4, 16, 5, 16)
    q = (
        wb.quantize(Lambda(function, is_conv).eval(), "static", calibration=[x])
        if is_conv
        else wb.quantize(Lambda(function))
    )
    assert compute_sqnr_db(q(x), wb.fuse(q)(x)) > (35 if is_conv else 55)


def test_nested_arguments_and_outputs_are_supported():
    q = wb.quantize(Lambda(lambda m, x: {"sum": [m.a(x["a"]) + m.b(x["rest"][0]) * x["rest"][1]]}))
    fused = wb.fuse(q)
    for factor in (2, 3, 3):
        x = {"a": torch.randn(4, 16), "rest": (torch.randn(4, 16), factor)}
        assert compute_sqnr_db(q(x)["sum"][0], fused(x)["sum"][0]) > 55
    assert fused.report().traces == 2


def test_every_layer_type_runs_fused():
    q, inputs = wb.quantize(AllLayersModel(), calibration=[create_batch(16)]), create_batch()
    assert compute_sqnr_db(q(*inputs), wb.fuse(q)(*inputs)) > 40


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda m, x: m.a(x) if x.sum() > 0 else m.b(x), "branches on a tensor's values"),
        (lambda m, x: m.a(x.mul_(1)), "changes its input"),
        (lambda m, x: setattr(m, "saved", m.a(x)) or m.saved, "keeps a result"),
    ],
)
def test_untraceable_model_runs_unfused_and_reports_reason(function, reason):
    q, x = wb.quantize(Lambda(function)), torch.rand(2, 16)
    fused = wb.fuse(q)
    with pytest.warns(wb.WorkbenchWarning, match=reason):
        assert fused(x).equal(q(x))
    assert fused(-x).equal(q(-x))
    assert reason in str(fused.report())


def test_invalid_input_raises_without_disabling_fusion():
    fused = wb.fuse(wb.quantize(build_mlp()))
    with pytest.raises((ValueError, RuntimeError), match="takes 32 features"):
        fused(torch.randn(2, 31))
    assert "workbench::dense" in record_op_names(lambda: fused(torch.randn(2, 32)))


@pytest.mark.slow
def test_fused_models_use_their_current_weights_without_retracing():
    inputs = create_token_batch(2, 9)
    qconfigs = [wb.QConfig(weight_bits=4 + i % 5, alpha=0.2 * (i // 5)) for i in range(20)]
    copies = [
        wb.quantize(models.build_bert(), qconfig, calibration=[inputs]) for qconfig in qconfigs
    ]
    fused_models, expected_outputs = list(map(wb.fuse, copies)), [q(**inputs)[0] for q in copies]
    states = [copy.deepcopy(q.state_dict()) for q in copies]
    for shift in (0, 5):
        for index, fused_model in enumerate(fused_models):
            source_index = (index + shift) % 20
            fused_model.load_state_dict(states[source_index])
            assert compute_sqnr_db(expected_outputs[source_index], fused_model(**inputs)[0]) > 50
            assert fused_model.report().traces == 1
            assert fused_model.report().fused["self_attention"] == 2
            assert not fused_model.report().fallbacks


def test_fused_module_tracks_replaced_tensors_and_modules():
    model, x = nn.Sequential(build_mlp(), nn.LayerNorm(8)), torch.randn(3, 32)
    q = wb.quantize(model)
    fused = wb.fuse(q)
    fused(x)
    q.load_state_dict({**q.state_dict(), "1.bias": torch.ones(8)}, assign=True)
    assert compute_sqnr_db(q(x), fused(x)) > 55
    q[0][1] = nn.Tanh()
    assert compute_sqnr_db(q(x), fused(x)) > 55
    assert compute_sqnr_db(q.bfloat16()(x.bfloat16()), fused(x.bfloat16())) > 35


def test_fused_module_supports_threads_copying_and_serialization(tmp_path):
    q, inputs = (
        wb.quantize(models.build_bert()),
        [create_token_batch(1 + i % 3, 4 + i) for i in range(12)],
    )
    fused = wb.fuse(q)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda batch: fused(**batch)[0], inputs))
    assert fused.state_dict().keys() == q.state_dict().keys()
    assert (fused.config, fused.report().traces) == (q.config, 2)
    wb.save(fused, tmp_path)
    for restored in (
        copy.deepcopy(fused),
        pickle.loads(pickle.dumps(fused)),
        wb.fuse(wb.load(tmp_path, models.build_bert())),
    ):
        assert all(
            restored(**batch)[0].equal(result)
            for batch, result in zip(inputs, results, strict=True)
        )


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["workbench", "inductor"])
def test_torch_compile_handles_dynamic_shapes_in_one_graph(backend, find_program):
    find_program("g++", "clang++", "cl")
    torch.compiler.reset()
    cases = [
        (models.build_bert(), [((), create_token_batch(*shape)) for shape in [(3, 8), (5, 11)]]),
        (
            models.FeatureNet(),
            [((torch.randn(shape),), {}) for shape in [(2, 3, 16, 20), (5, 3, 24, 8)]],
        ),
        (AllLayersModel(), [(create_batch(size), {}) for size in (4, 7)]),
    ]
    for model, calls in cases:
        q = wb.quantize(model, calibration=[args or kwargs for args, kwargs in calls])
        compiled = torch.compile(q, backend=backend, fullgraph=True, dynamic=True)
        for index, (args, kwargs) in enumerate(calls):
            with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
                assert compute_sqnr_db(q(*args, **kwargs)[0], compiled(*args, **kwargs)[0]) > 35


def test_backend_shares_graph_but_not_weights():
    torch.compiler.reset()
    inputs = create_token_batch(2, 9)
    for index in range(12):
        q = wb.quantize(models.build_bert())
        compiled = torch.compile(q, backend="workbench")
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            assert compute_sqnr_db(q(**inputs)[0], compiled(**inputs)[0]) > 50
    assert record_op_names(lambda: compiled(**inputs)).count("workbench::self_attention") == 2


def test_backend_fuses_around_data_dependent_branch():
    torch.compiler.reset()
    q = wb.quantize(Lambda(lambda m, x: m.b(m.a(x).relu()) if x.sum() > 0 else m.c(x)))
    compiled, x = torch.compile(q, backend="workbench"), torch.rand(2, 16)
    assert compiled(x).equal(q(x))
    assert compiled(-x).equal(q(-x))
    assert "workbench::dense" in record_op_names(lambda: compiled(x))


@pytest.mark.parametrize("engine_name", ["auto", "reference"])
def test_torch_export_round_trips_with_dynamic_batch_size(engine_name, tmp_path):
    q, inputs = (
        wb.quantize(AllLayersModel(), calibration=[create_batch(16)], engine=engine_name),
        create_batch(7),
    )
    dynamic_batch = {0: torch.export.Dim.AUTO}
    torch.export.save(
        torch.export.export(q, create_batch(7), dynamic_shapes=(dynamic_batch, dynamic_batch)),
        tmp_path / "q.pt2",
    )
    exported = torch.export.load(tmp_path / "q.pt2").module()
    for arguments in inputs, create_batch(3):
        assert compute_sqnr_db(q(*arguments), exported(*arguments)) > 55
