"""A packed layer's float weight, as an operator, so that a graph can drop it when it is unused."""

import torch
from torch import Tensor

from workbench.engines import packing
from workbench.engines.cuda import layout as cuda_layout

SCHEMA = '(Tensor packed, SymInt n, SymInt k, SymInt groups, str spec="") -> Tensor'


@torch.library.custom_op("workbench_reference::float_weight", mutates_args=(), schema=SCHEMA)
def dequantize_weight(packed: Tensor, n: int, k: int, groups: int, layout_text: str = "") -> Tensor:
    """Return the [n, k] matrix with smoothing undone. `layout_text` is `WeightLayout.text`."""
    if layout_text:
        spec = cuda_layout.parse_spec(layout_text)
        params, group_size = cuda_layout.unpack_params(packed, spec), spec.scheme.group_size
    else:
        params, group_size = packing.unpack_params(packed), packing.read_header(packed).group_size
    matrix = params.dequantize_weight(group_size).contiguous()
    if params.input_multiplier is None:
        return matrix
    multiplier = params.input_multiplier.view(groups, 1, -1)
    return (matrix.view(groups, -1, multiplier.shape[2]) * multiplier).view(n, k)


dequantize_weight.register_fake(
    lambda packed, n, k, *_: packed.new_empty(n, k, dtype=torch.float32)
)
