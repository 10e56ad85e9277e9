"""An int8 layer rejects what it would otherwise discard: writes to its weights, and gradients."""

import copy

import pytest
import torch
from torch import nn

import workbench as wb
from tests.support import FunctionModule, build_mlp, compute_sqnr_db

WRITES = {
    "in place": lambda tensor: tensor.mul_(2),
    "data": lambda tensor: tensor.data.zero_(),
    "data assignment": lambda tensor: setattr(tensor, "data", torch.zeros(tensor.shape)),
    "item": lambda tensor: tensor.__setitem__(slice(2), 0),
    "view": lambda tensor: tensor.view(-1)[:3].fill_(1),
    "chunk": lambda tensor: tensor.chunk(2)[1].zero_(),
    "out": lambda tensor: torch.neg(torch.ones(tensor.shape), out=tensor),
    "init": nn.init.zeros_,
    "foreach": lambda tensor: torch._foreach_zero_([tensor]),
}


@pytest.mark.parametrize("name", ["weight", "bias"])
@pytest.mark.parametrize("write", WRITES)
def test_in_place_write_to_weight_or_bias_raises(write, name):
    with pytest.raises(RuntimeError, match="cannot be changed in place or replaced"):
        WRITES[write](getattr(wb.quantize(build_mlp())[0], name))


@pytest.mark.parametrize("name", ["weight", "bias"])
def test_assignment_to_weight_or_bias_raises(name):
    model = build_mlp()
    with pytest.raises(RuntimeError, match="cannot be changed in place or replaced"):
        setattr(wb.quantize(model)[0], name, getattr(model[0], name))


def test_bias_can_be_read_and_its_copy_written():
    model = build_mlp()
    bias = wb.quantize(model)[0].bias
    assert bias[2:5].equal(model[0].bias[2:5])
    assert copy.deepcopy(bias).add_(1).equal(model[0].bias + 1)
    assert not bias.numpy().flags.writeable


@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Linear(16, 16), (2, 16)),
        (nn.Conv2d(16, 16, 1), (2, 16, 4, 4)),
        (nn.ConvTranspose1d(16, 16, 1), (2, 16, 4)),
        (nn.GRU(16, 16), (3, 2, 16)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_backward_raises_with_residual_connection(layer, shape, is_fused):
    quantized = wb.quantize(FunctionModule(lambda module, x: x + module.layer(x)[0], layer=layer))
    x = torch.randn(shape, requires_grad=True)
    output = (wb.fuse(quantized) if is_fused else quantized)(x)
    assert compute_sqnr_db(quantized(x.detach()), output.detach()) > 60
    with pytest.raises(wb.WorkbenchError, match="has no backward pass"):
        output.sum().backward()


def test_float_head_trains_on_int8_features():
    quantized, head = wb.quantize(build_mlp()), nn.Linear(8, 1)
    features = quantized(torch.randn(4, 32))
    head(features).sum().backward()
    torch.testing.assert_close(head.weight.grad[0], features.sum(0))
