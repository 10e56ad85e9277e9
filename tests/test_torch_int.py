"""torch-int's functions against their definitions, and its OPT against the upstream exporter's."""

import copy
from functools import partial

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn

import workbench as wb
from tests.support import compute_sqnr_db, get_shared_path, record_op_names
from workbench.torch_int import _CUDA
from workbench.torch_int.functional import bmm, fused, quantization
from workbench.torch_int.models.opt import Int8OPTForCausalLM, Int8OPTModel
from workbench.torch_int.nn.bmm import BMM_S8T_S8N_F32T, BMM_S8T_S8N_S8T, BMM_S8T_S8N_S32T
from workbench.torch_int.nn.fused import DQ_Add_LayerNorm_Q, LayerNormQ
from workbench.torch_int.nn.linear import (
    W8A8B8O8Linear,
    W8A8B8O8LinearReLU,
    W8A8B32O32Linear,
    W8A8B32O32LinearWithoutScaling,
    W8A8BFP32OFP32Linear,
    W8A16Linear,
    W8FakeA8Linear,
)

sizes = st.integers(1, 70)
scalars = st.floats(2**-14, 2**-5, width=32)


def create_random_int8(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8)


def round_to_int8(values):
    return values.round().clamp(-128, 127).char()


@given(m=st.integers(0, 40), n=sizes, k=sizes, alpha=scalars, beta=scalars)
def test_linear_functions_match_reference_exactly(m, n, k, alpha, beta):
    x, weight = create_random_int8(m, k), create_random_int8(n, k)
    accumulators = x.long() @ weight.long().T

    def apply_epilogue(bias):
        return (alpha * accumulators.double() + (beta * bias.float()).double()).float()

    int8_bias, int32_bias, float_bias = (
        create_random_int8(n),
        torch.randint(-9999, 9999, (1, n)).int(),
        torch.randn(n),
    )
    results = [
        (_CUDA.linear_a8_w8_b32_o32(x, weight, int32_bias), (accumulators + int32_bias).int()),
        (
            _CUDA.linear_a8_w8_b32_o32_with_scaling(x, weight, int32_bias, alpha, beta),
            apply_epilogue(int32_bias).round().int(),
        ),
        (
            _CUDA.linear_a8_w8_bfp32_ofp32(x, weight, float_bias, alpha, beta),
            apply_epilogue(float_bias),
        ),
        (
            _CUDA.linear_a8_w8_b8_o8(x, weight, int8_bias, alpha, beta),
            round_to_int8(apply_epilogue(int8_bias)),
        ),
        (
            _CUDA.linear_relu_a8_w8_b8_o8(x, weight, int8_bias, alpha, beta),
            round_to_int8(apply_epilogue(int8_bias).relu()),
        ),
    ]
    for actual, expected in results:
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@given(m=sizes, n=sizes, k=sizes, alpha=scalars)
def test_bmm_matches_reference_exactly(m, n, k, alpha):
    a, b = create_random_int8(3, m, k), create_random_int8(3, n, k)
    accumulators = (a.long() @ b.long().mT).int()
    for actual, expected in [
        (BMM_S8T_S8N_S32T()(a, b), accumulators),
        (bmm.bmm_i8_o32(a, b), accumulators),
        (BMM_S8T_S8N_F32T.from_scale(alpha, 2.0)(a, b), accumulators * (2 * alpha)),
        (
            BMM_S8T_S8N_S8T.from_scale(alpha, 2.0, 4.0)(a, b),
            round_to_int8(accumulators * (alpha / 2)),
        ),
        (bmm.bmm_i8_o8(a, b, alpha), round_to_int8(accumulators * alpha)),
    ]:
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_invalid_arguments_raise_descriptive_errors():
    with pytest.raises(ValueError, match=r"not \[2, 8\], \[4, 9\] and \[4\]"):
        _CUDA.linear_a8_w8_b8_o8(
            create_random_int8(2, 8), create_random_int8(4, 9), create_random_int8(4), 1, 1
        )
    with pytest.raises(TypeError, match=r"bias must be torch\.float32"):
        _CUDA.linear_a8_w8_bfp32_ofp32(
            create_random_int8(2, 8), create_random_int8(4, 8), create_random_int8(4), 1, 1
        )
    with pytest.raises(TypeError, match="must be int8"):
        W8A8B8O8Linear(8, 4)(torch.ones(2, 8))
    with pytest.raises(ValueError, match="act_quant must be one of"):
        W8FakeA8Linear(8, 4, act_quant="per_row")


@pytest.mark.parametrize("bias", [True, False])
def test_linear_from_float_matches_float_layer(bias):
    layer, x = nn.Linear(64, 48, bias), torch.randn(2, 9, 64)
    original_state, reference_output = copy.deepcopy(layer.state_dict()), layer(x).detach()
    quantized_input, input_scale = quantization.quantize_per_tensor_absmax(x)
    output_scale = reference_output.abs().max() / 127
    for quantized_layer, layer_input, dequantization_scale, expected in [
        (
            W8A8B8O8Linear.from_float(layer, input_scale, output_scale),
            quantized_input,
            output_scale,
            reference_output,
        ),
        (
            W8A8B8O8LinearReLU.from_float(layer, input_scale, output_scale),
            quantized_input,
            output_scale,
            reference_output.relu(),
        ),
        (
            W8A8B32O32Linear.from_float(layer, input_scale, output_scale),
            quantized_input,
            output_scale,
            reference_output,
        ),
        (W8A8BFP32OFP32Linear.from_float(layer, input_scale), quantized_input, 1, reference_output),
        (W8A16Linear.from_float(layer), x, 1, reference_output),
        (W8A16Linear.from_float(layer, "per_tensor"), x, 1, reference_output),
        (W8FakeA8Linear.from_float(layer, "per_tensor"), x, 1, reference_output),
    ]:
        assert compute_sqnr_db(expected, quantized_layer(layer_input) * dequantization_scale) > 33
        assert (
            compute_sqnr_db(
                expected, copy.deepcopy(quantized_layer).half()(layer_input) * dequantization_scale
            )
            > 33
        )
        assert (
            "workbench::batched_sums" in record_op_names(partial(quantized_layer, layer_input))
        ) == (layer_input is quantized_input)
        reloaded_layer = type(quantized_layer)(64, 48, *([bias] if layer_input is x else []))
        reloaded_layer.load_state_dict(quantized_layer.state_dict())
        assert compute_sqnr_db(expected, reloaded_layer(layer_input) * dequantization_scale) > 33
    torch.testing.assert_close(layer.state_dict(), original_state, rtol=0, atol=0)
    unscaled_layer = W8A8B32O32LinearWithoutScaling(64, 5)
    assert unscaled_layer(quantized_input).equal(
        (quantized_input.long() @ unscaled_layer.weight.long().T).int()
    )


def test_layer_norms_match_float_reference():
    norm, x = nn.LayerNorm(32), torch.randn(2, 5, 32)
    assert (LayerNormQ.from_float(norm, 0.02)(x) - round_to_int8(norm(x) / 0.02)).abs().max() <= 1
    layer, accumulators = DQ_Add_LayerNorm_Q(32), torch.randint(-(10**6), 10**6, x.shape).int()
    layer.input_scale, layer.weight = 1e-6, torch.full((32,), 40.0)
    residual, normalized = layer(x, accumulators)
    torch.testing.assert_close(residual, x + 1e-6 * accumulators)
    assert normalized.equal(round_to_int8(nn.functional.layer_norm(residual, (32,), layer.weight)))
    half_outputs = fused.dq_add_layernorm_q_cpp(
        accumulators, 1e-6, x.half(), layer.weight, layer.bias, 1e-5
    )
    assert compute_sqnr_db(residual, half_outputs[0]) > 60


def test_quantization_functions_round_trip_without_mutating_input():
    x = torch.randn(6, 20) + 1
    original = x.clone()
    quantized, scale, offset = quantization.dynamic_quantize_activation_per_tensor_zeropoint(x)
    assert (quantized * scale + offset - x).abs().max() <= scale
    rows, row_scales = quantization.dynamic_quantize_activation_per_token_absmax(x)
    weight, scales = quantization.quantize_weight_per_channel_absmax(x)
    accumulators = rows.int() @ weight.int().T
    output = quantization.dequantize_activation_w_per_channel_a_per_token(
        accumulators, scales, row_scales
    )
    assert compute_sqnr_db(x @ x.T, output) > 40
    assert not quantization.quantize_per_tensor_absmax(torch.zeros(3))[0].any()
    assert x.equal(original)


def test_upstream_checkpoint_loads_and_round_trips(tmp_path):
    directory = get_shared_path("opt-smoothquant-tiny")
    expected = load_file(get_shared_path("opt-smoothquant-tiny.expected.safetensors"))
    ids = expected["input_ids"]
    model = Int8OPTForCausalLM.from_pretrained(directory, torch_dtype="auto", device_map="auto")
    assert compute_sqnr_db(expected["logits"], model(ids).logits) >= 45
    half_model = Int8OPTForCausalLM.from_pretrained(directory, torch_dtype=torch.float16)
    assert compute_sqnr_db(expected["logits"], half_model(ids).logits) >= 25
    model.save_pretrained(tmp_path)
    upstream_state = torch.load(directory / "pytorch_model.bin", weights_only=True)
    assert load_file(tmp_path / "model.safetensors").keys() == upstream_state.keys() - {
        "lm_head.weight"
    }
    assert wb.load(tmp_path)(ids).logits.equal(wb.load(directory)(ids).logits)


def test_opt_from_float_matches_float_model(tmp_path):
    sizes = {"hidden_size": 32, "ffn_dim": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = transformers.OPTForCausalLM(transformers.OPTConfig(vocab_size=50, **sizes)).eval()
    ids = torch.randint(3, 50, (2, 12))
    reference_output = model(ids).logits
    absmax = {"attn_input": 4, "out_input": 0.5, "fc1_input": 4, "fc2_input": 0.5}
    absmax |= {f"{projection}_output": 0.5 for projection in "qkv"}
    scales = [{f"{name}_scale": value / 127 for name, value in absmax.items()}] * 2
    int8_model = Int8OPTForCausalLM.from_float(model, scales)
    assert model(ids).logits.equal(reference_output)
    assert compute_sqnr_db(reference_output, int8_model(ids).logits) > 30
    assert (
        type(int8_model.model) is type(Int8OPTModel.from_float(model.model, scales)) is Int8OPTModel
    )
    options = {"max_new_tokens": 8, "do_sample": False}
    assert int8_model.generate(ids, **options).equal(
        int8_model.generate(ids, use_cache=False, **options)
    )
    int8_model.save_pretrained(tmp_path)
    assert compute_sqnr_db(int8_model(ids).logits, wb.load(tmp_path)(ids).logits) > 45
    with pytest.raises(ValueError, match="scales for 1 layers, but the model has 2"):
        Int8OPTForCausalLM.from_float(model, scales[:1])
