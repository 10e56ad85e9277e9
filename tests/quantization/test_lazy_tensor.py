import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from workbench.core.errors import ModelError
from workbench.quantization.offload.lazy_tensor import (
    LazyTensor,
    compute_eagerly,
    materialize_during_calls,
    materialize_tensor,
)

OPERATIONS = [
    lambda x: x.T,
    lambda x: x.to("cpu", torch.bfloat16),
    lambda x: torch.cat([x, x], 1),
    lambda x: torch.stack(x.chunk(1))[0],
    lambda x: x.split(2)[-1],
    lambda x: x.contiguous() * 3,
    lambda x: x[::2],
]


@given(st.lists(st.sampled_from(OPERATIONS), max_size=5))
def test_operations_are_deferred_until_materialization(operations):
    expected, reads = torch.arange(30.0).view(5, 6), []
    lazy_tensor = LazyTensor(lambda stored=expected: reads.append(1) or stored, expected)
    for operation in operations:
        expected, lazy_tensor = operation(expected), operation(lazy_tensor)
    assert (lazy_tensor.shape, lazy_tensor.dtype, reads) == (expected.shape, expected.dtype, [])
    assert materialize_tensor(lazy_tensor).equal(expected)
    assert (lazy_tensor + expected).equal(2 * expected)


class WeightDoublingLinear(nn.Linear):
    def forward(self, x):
        self.weight.mul_(2)
        return super().forward(x)


def test_in_place_write_is_rejected():
    layer, template = WeightDoublingLinear(2, 2), torch.empty(2, 2)
    layer.weight = nn.Parameter(LazyTensor(lambda: torch.ones(2, 2), template))
    with torch.no_grad(), compute_eagerly():
        with pytest.raises(ModelError, match="changes its own weights"):
            layer.weight.data[0].zero_()
        with materialize_during_calls([layer]), pytest.raises(ModelError, match="changes its own"):
            layer(torch.ones(2))
    assert isinstance(layer.weight, LazyTensor)
