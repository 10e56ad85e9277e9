import copy

import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.checkpoint import checkpoint

import workbench as wb
from tests.support import FunctionModule, build_mlp, compute_sqnr_db
from tests.zoo import AllLayersModel, create_batch
from workbench.quantization.qconfig import PRESETS


@pytest.mark.parametrize("preset", PRESETS)
def test_fake_quantized_layers_have_gradients_and_match_int8_layers(preset):
    inputs = create_batch(8)
    qat_model = wb.prepare_qat(AllLayersModel(), preset, calibration=[inputs])
    assert qat_model.training
    qat_model(*inputs).square().sum().backward()
    assert all(weight.grad.isfinite().all() for weight in qat_model.parameters())
    assert all(weight.grad.any() for weight in qat_model.parameters() if weight.dim() > 1)
    q = wb.convert(qat_model)
    assert compute_sqnr_db(qat_model.eval()(*inputs), q(*inputs)) > 50
    assert all(layer.engine for layer in wb.summary(q).layers)
    assert all("simulated" in layer.precision for layer in wb.summary(qat_model).layers)


def test_ranges_update_in_training_until_frozen():
    qat_model = wb.prepare_qat(build_mlp(), "static", calibration=[torch.randn(8, 32)])

    def is_range_updated():
        previous_range = qat_model[0].range.clone()
        qat_model(10 * torch.randn(8, 32))
        return not qat_model[0].range.equal(previous_range)

    assert is_range_updated()
    qat_model.eval()
    assert not is_range_updated()
    wb.freeze_ranges(qat_model.train())
    assert not is_range_updated()


def test_save_and_benchmark_reject_unconverted_model(tmp_path):
    model, x = build_mlp(), torch.randn(2, 32)
    qat_model = wb.prepare_qat(model, "dynamic")
    for call in (lambda: wb.save(qat_model, tmp_path), lambda: wb.benchmark(model, qat_model, [x])):
        with pytest.raises(wb.WorkbenchError, match=r"wb\.convert"):
            call()
    with pytest.raises(wb.WorkbenchError, match="prepare_qat"):
        wb.convert(model)


def train_model(model, images, labels, epoch_count, learning_rate):
    optimizer = torch.optim.Adam(model.train().parameters(), learning_rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epoch_count)
    for _ in range(epoch_count):
        for indices in torch.randperm(len(labels)).split(64):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[indices]), labels[indices]).backward()
            optimizer.step()
        schedule.step()
    return model.eval()


@pytest.mark.slow
def test_qat_recovers_4_bit_accuracy_on_digits():
    """On the UCI optical digits of Alpaydin and Kaynak. Three folds score every image once."""
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16
    labels = torch.tensor(digits.target)
    int4_qconfig = wb.QConfig(activations="static", weight_bits=4, weight_granularity="tensor")
    correct_counts = dict.fromkeys(["float", "static", "4 bits", "4 bits, trained"], 0)
    for fold in range(3):
        held_out = torch.arange(len(labels)) % 3 == fold
        training_data = images[~held_out], labels[~held_out]
        model = nn.Sequential(
            *(nn.Conv2d(1, 6, 3), nn.ReLU(), nn.Conv2d(6, 6, 3, 2), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(24, 10)),
        )
        train_model(model, *training_data, epoch_count=40, learning_rate=0.02)
        qat_model = wb.prepare_qat(
            copy.deepcopy(model), int4_qconfig, calibration=[training_data[0]]
        )
        models = (
            model,
            wb.quantize(model, "static", calibration=[training_data[0]]),
            wb.quantize(model, int4_qconfig, calibration=[training_data[0]]),
            wb.convert(train_model(qat_model, *training_data, epoch_count=15, learning_rate=0.003)),
        )
        for name, candidate in zip(correct_counts, models, strict=True):
            predictions = candidate(images[held_out]).argmax(1)
            correct_counts[name] += int((predictions == labels[held_out]).sum())
    accuracy_percent = {name: 100 * count / len(labels) for name, count in correct_counts.items()}
    print(accuracy_percent)
    accuracy_drop = accuracy_percent["float"] - accuracy_percent["4 bits"]
    assert accuracy_percent["static"] >= accuracy_percent["float"] - 0.5 > 93
    assert accuracy_drop > 1
    assert accuracy_percent["4 bits, trained"] >= accuracy_percent["4 bits"] + accuracy_drop / 2


def test_weight_that_is_read_directly_is_rounded_and_trains():
    def forward(module, x):
        return nn.functional.linear(x, module.linear.weight)

    model, x = FunctionModule(forward, linear=nn.Linear(32, 32)), torch.randn(4, 32)
    prepared = wb.prepare_qat(model, wb.QConfig(weight_bits=3))
    output = prepared(x)
    output.sum().backward()
    with pytest.warns(wb.WorkbenchWarning, match="reads an int8 layer's weight"):
        assert compute_sqnr_db(wb.convert(prepared)(x), output) > 60
    assert compute_sqnr_db(model(x), output) < 25
    assert prepared.linear.weight.grad.any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_range_updates_in_16_bit_model(dtype):
    x = torch.linspace(-1, 1, 64).view(2, 32)
    prepared = wb.prepare_qat(nn.Sequential(nn.Linear(32, 8)), calibration=[x]).to(dtype)
    for _ in range(300):
        prepared((1.1 * x).to(dtype))
    assert prepared[0].range[1] > 1.09


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_updates_a_range_once(use_reentrant):
    model, x = build_mlp(), torch.randn(8, 32, requires_grad=True)
    baseline, checkpointed = (wb.prepare_qat(model, calibration=[0.5 * x]) for _ in range(2))
    baseline(x).sum().backward()
    checkpoint(checkpointed, x, use_reentrant=use_reentrant).sum().backward()
    assert checkpointed[2].range.equal(baseline[2].range)
    assert checkpointed[0].weight.grad.equal(baseline[0].weight.grad)


def test_state_dict_keeps_frozen_ranges_and_loads_into_float_model():
    model, x = build_mlp(), torch.randn(8, 32)
    prepared, resumed = (wb.prepare_qat(model, calibration=[x]) for _ in range(2))
    wb.freeze_ranges(prepared)
    resumed.load_state_dict(prepared.state_dict())
    resumed(5 * x)
    assert resumed[0].range.equal(prepared[0].range)
    float_model = build_mlp()
    assert not float_model.load_state_dict(prepared.state_dict(), strict=False).missing_keys
    assert float_model(x).equal(model(x))
