import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import workbench as wb
from tests import zoo
from tests.memory import needs_linux, run_python
from tests.support import build_mlp
from workbench.engines.registry import get_best_engine
from workbench.quantization.copy_on_write import CopyOnWriteParameter
from workbench.quantization.pipeline import QuantizationPipeline

WRITES = {
    "in place": lambda weight: weight.mul_(2),
    "through data": lambda weight: weight.data.clamp_(-0.01, 0.01),
    "through a view": lambda weight: weight.T[0].zero_(),
    "by index": lambda weight: weight.__setitem__(0, 1),
    "as out": lambda weight: torch.addmm(weight, torch.eye(8), torch.eye(8), out=weight),
    "through numpy": lambda weight: weight.detach().numpy().fill(1),
    "in a list": lambda weight: torch._foreach_mul_([weight], 2),
    "by max_norm": lambda weight: functional.embedding(torch.arange(8), weight, max_norm=0.01),
    "by init": nn.init.ones_,
}


class WeightWritingModel(nn.Module):
    def __init__(self, write):
        super().__init__()
        self.first, self.second, self.write = nn.Linear(8, 8), nn.Linear(8, 8), write

    def forward(self, x):
        self.write(self.first.weight)
        return self.second(self.first(x))


@pytest.mark.parametrize("write", WRITES)
def test_weight_write_during_calibration_does_not_modify_source_model(write):
    model = WeightWritingModel(WRITES[write])
    original_state = copy.deepcopy(model.state_dict())
    qconfig = wb.QConfig(activations="static", overrides={"first": "float"})
    quantized = wb.quantize(model, qconfig, calibration=[torch.randn(4, 8)] * 2)
    torch.testing.assert_close(model.state_dict(), original_state, rtol=0, atol=0)
    assert not quantized.first.weight.equal(original_state["first.weight"])


def get_storage_pointers(*tensors):
    return {tensor.untyped_storage().data_ptr() for tensor in tensors if tensor.numel()}


@pytest.mark.parametrize("float_name", ["words", "out", "image", "attention"])
def test_quantized_model_shares_no_storage_with_source_model(float_name):
    model = zoo.AllLayersModel()
    model.unregistered = [model.mix]
    qconfig = wb.QConfig.preset("auto", overrides={float_name: "float"})
    quantized = wb.quantize(model, qconfig, calibration=[zoo.create_batch()])
    result_tensors = [
        *quantized.parameters(),
        *quantized.buffers(),
        quantized.unregistered[0].weight,
    ]
    assert CopyOnWriteParameter not in map(type, result_tensors)
    assert get_storage_pointers(*result_tensors).isdisjoint(
        get_storage_pointers(*model.parameters(), *model.buffers())
    )
    assert all(
        type(weight) is nn.Parameter and weight.requires_grad for weight in model.parameters()
    )


def test_tune_metric_can_compile_copy_and_mutate_its_candidate():
    model, x = build_mlp(), torch.randn(8, 32)
    original_state = copy.deepcopy(model.state_dict())

    def compute_score(candidate):
        score = torch.compile(candidate, backend="eager")(x).mean()
        torch.testing.assert_close(copy.deepcopy(candidate)(x).mean(), score)
        for weight in candidate.parameters():
            weight.add_(0.001)
        return score

    wb.tune(model, [x], metric=compute_score, max_drop=1)
    torch.testing.assert_close(model.state_dict(), original_state, rtol=0, atol=0)


PEAK_MEMORY_SCRIPT = """
import torch
from torch import nn
import workbench as wb
from tests.memory import measure_peak_growth

def build_model(layer_count):
    return nn.Sequential(*(nn.Linear(512, 512) for _ in range(layer_count)))

def quantize_model(model):
    wb.quantize(model, wb.QConfig(alpha=0.5, min_sqnr_db=0), calibration=[torch.randn(8, 512)])

quantize_model(build_model(2))
large = build_model(128)
float_bytes = sum(weight.nbytes for weight in large.parameters())
print(measure_peak_growth(lambda: quantize_model(large)) / float_bytes)
"""


@pytest.mark.slow
@needs_linux
def test_quantizing_makes_no_copy_of_the_float_weights():
    process = run_python(PEAK_MEMORY_SCRIPT)
    assert process.returncode == 0, process.stderr
    assert float(process.stdout) < 0.6  # the int8 result is 0.25


def test_weight_held_only_by_a_closure_is_copied():
    model = nn.Sequential(nn.Linear(8, 8))
    pipeline = QuantizationPipeline(model, wb.QConfig(), None, get_best_engine())
    shared_weight = pipeline.prepared.model[0].weight
    pipeline.prepared.model.get_weight = lambda: shared_weight
    weight = pipeline.build_model().get_weight()
    assert type(weight) is nn.Parameter
    assert weight.data_ptr() != model[0].weight.data_ptr()
