"""A quantized model supports the nn.Module API."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import workbench as wb
from tests.support import build_mlp, compute_sqnr_db, get_int8_layers
from tests.zoo import AllLayersModel, create_batch


@pytest.fixture
def model():
    return AllLayersModel().eval()


@pytest.fixture
def quantized(model):
    return wb.quantize(model, calibration=[create_batch(16)])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("preset", ["auto", "static", "weight-only"])
def test_model_runs_in_other_float_dtypes(model, dtype, preset):
    ids, image = create_batch(16)
    expected, inputs = model(ids, image), (ids, image.to(dtype))
    cast_after = wb.quantize(model, preset, calibration=[(ids, image)]).to(dtype)
    cast_before = wb.quantize(model.to(dtype), preset, calibration=[inputs])
    for quantized in (cast_before, cast_after):
        assert quantized(*inputs).dtype == quantized.out.weight.dtype == dtype
        assert compute_sqnr_db(expected, quantized(*inputs)) > 28
        assert quantized.state_dict()["out.weight_scale"].dtype == torch.float32


def test_dtype_round_trip_preserves_output():
    quantized, x = wb.quantize(build_mlp()), torch.randn(3, 32)
    expected = quantized(x)
    assert quantized.half().type(torch.float64).float().cpu()(x).equal(expected)


def test_move_to_device_without_kernels_warns(compiled_engine):
    quantized = wb.quantize(build_mlp(), engine=compiled_engine.name)
    with pytest.warns(wb.WorkbenchWarning, match="no kernels for meta"):
        quantized.to("meta")
    assert quantized(torch.empty(3, 32, device="meta")).shape == (3, 8)


def test_state_dict_holds_unpacked_int8_tensors(quantized, model):
    state = quantized.state_dict()
    assert {type(value) for value in state.values()} == {torch.Tensor}
    for name in ("image.0", "image.2", "image.3", "mix", "out", "words"):
        assert state[f"{name}.weight"].dtype == torch.int8
        assert state[f"{name}.weight"].shape == model.get_submodule(name).weight.shape


def test_state_dict_loads_across_engines(quantized, engine):
    other_model, inputs = (
        wb.quantize(AllLayersModel(), calibration=[create_batch()], engine=engine.name),
        create_batch(),
    )
    other_model.load_state_dict(quantized.state_dict())
    other_model.offset.copy_(quantized.offset)
    assert compute_sqnr_db(quantized(*inputs), other_model(*inputs)) > 50
    torch.testing.assert_close(other_model.state_dict(), quantized.state_dict(), atol=0, rtol=0)
    assert other_model.words.packed is other_model.same_words.packed


def test_mismatched_state_dict_is_rejected():
    model = build_mlp()
    quantized, static = (
        wb.quantize(model),
        wb.quantize(model, "static", calibration=[torch.randn(4, 32)]),
    )
    with pytest.raises(RuntimeError, match=r"0.weight is torch.float32.*same qconfig"):
        quantized.load_state_dict(model.state_dict())
    with pytest.raises(RuntimeError, match=r"Unexpected.*0.input_scale"):
        quantized.load_state_dict(static.state_dict())
    with pytest.raises(RuntimeError, match=r"Missing.*0.input_scale"):
        static.load_state_dict(quantized.state_dict())


@pytest.mark.parametrize(
    "copy_function", [copy.deepcopy, lambda quantized: pickle.loads(pickle.dumps(quantized))]
)
def test_copy_is_equivalent_and_has_separate_storage(quantized, copy_function):
    other_model, inputs = copy_function(quantized), create_batch()
    assert other_model(*inputs).equal(quantized(*inputs))
    assert other_model.out.packed.data_ptr() != quantized.out.packed.data_ptr()
    assert wb.summary(other_model).layers == wb.summary(quantized).layers


def test_concurrent_calls_match_sequential_calls(quantized):
    inputs = [create_batch(size) for size in range(1, 33)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda batch: quantized(*batch), inputs))
    assert all(
        result.equal(quantized(*batch)) for result, batch in zip(results, inputs, strict=True)
    )


def test_quantize_in_inference_mode_returns_mutable_module():
    with torch.inference_mode():
        model, x = build_mlp(), torch.randn(8, 32)
        quantized = wb.quantize(model, calibration=[x])
    quantized.load_state_dict(quantized.state_dict())
    assert compute_sqnr_db(model(x).detach(), quantized(x)) > 30


class DirectWeightReader(nn.Module):
    def __init__(self):
        super().__init__()
        self.called_layer, self.weight_source = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x):
        return nn.functional.linear(
            self.called_layer(x), self.weight_source.weight, self.weight_source.bias
        )


def test_directly_read_weight_stays_float_or_warns():
    model, x = DirectWeightReader(), torch.randn(8, 16)
    calibrated, uncalibrated = wb.quantize(model, calibration=[x]), wb.quantize(model)
    assert wb.summary(calibrated).in_float == {
        "weight_source": "the model reads its weight directly"
    }
    with pytest.warns(wb.WorkbenchWarning, match="dequantized each time"):
        assert compute_sqnr_db(model(x), uncalibrated(x)) > 30
    with pytest.raises(RuntimeError, match="cannot be changed in place"):
        uncalibrated.weight_source.weight.data.zero_()


def test_float_layer_attributes_are_preserved(quantized):
    assert (
        quantized.out.in_features,
        quantized.mix.kernel_size,
        quantized.words.num_embeddings,
    ) == (16, (3,), 20)
    assert (quantized.lstm.hidden_size, quantized.attention.embed_dim) == (16, 16)
    assert len(get_int8_layers(quantized)) == 14
