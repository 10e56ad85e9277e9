"""The self-check that a GPU must pass before the engine is offered on it."""

import torch

from workbench.core.window import Window, WindowAxis
from workbench.engines import packing, reference
from workbench.engines.cuda import gpu, layout
from workbench.engines.cuda.ops import OPS
from workbench.engines.layer_params import QuantizedLayerParams, Scheme

OUT_CHANNELS, IN_CHANNELS = 83, 150
WINDOW_PARAMS = Window(
    *[WindowAxis(kernel_size=3, padding_before=1, padding_after=1)] * 2
).to_list()


def _create_packed_layer(
    scheme: Scheme, tap_count: int, generator: torch.Generator, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor, str]:
    """Return a random layer packed for the reference, packed for the GPU, and its spec text."""
    spec = layout.MatrixSpec(
        scheme=scheme,
        out_channels=OUT_CHANNELS,
        tap_length=IN_CHANNELS,
        tap_count=tap_count,
        in_channels=IN_CHANNELS,
    )
    weight_limit = 2 ** (scheme.weight_bits - 1)
    quantized_weight = torch.randint(
        -weight_limit, weight_limit, (OUT_CHANNELS, spec.k), generator=generator, dtype=torch.int8
    )
    quantized_weight[0], quantized_weight[1] = -weight_limit, weight_limit - 1
    scale, bias, multiplier = (
        torch.rand(shape, generator=generator, dtype=torch.float32)
        for shape in ((OUT_CHANNELS, spec.scale_group_count), OUT_CHANNELS, IN_CHANNELS)
    )
    params = QuantizedLayerParams(
        quantized_weight=quantized_weight,
        weight_scale=scale,
        bias=bias,
        input_multiplier=multiplier,
    )
    return (
        packing.pack_params(params, scheme, -1),
        layout.pack_params(params, spec).to(device),
        spec.text,
    )


def run_self_check(device: torch.device) -> bool:
    """Compare each tensor-core main loop with the reference, on ragged and extreme inputs."""
    generator = torch.Generator().manual_seed(0)
    with torch.device("cpu"), torch.autocast("cpu", enabled=False):
        x = torch.randn(70, IN_CHANNELS, generator=generator, dtype=torch.float32)
        x[0] = 1
        matches = []
        host_packed, *layer = _create_packed_layer(Scheme(), 1, generator, device)
        expected = reference.linear(x, host_packed, OUT_CHANNELS)
        # One row, a few, and enough for a large tile on every SM.
        for row_count in (1, len(x), 128 * gpu.get_gpu_properties(device).sm_count):
            row_indices = torch.arange(row_count) % len(x)
            matches.append(
                OPS.linear(x[row_indices].to(device), *layer).cpu().equal(expected[row_indices])
            )

        host_packed, *layer = _create_packed_layer(Scheme(), 9, generator, device)
        image = x.view(2, 5, 7, IN_CHANNELS).movedim(3, 1)
        actual = OPS.conv(image.to(device), *layer, WINDOW_PARAMS, True, [], 0.0, None, [])
        matches.append(
            actual.cpu().equal(
                reference.conv(image, host_packed, OUT_CHANNELS, WINDOW_PARAMS, True, 0)
            )
        )

        int4_scheme = Scheme(weight_bits=4, group_size=64, input_mode="float")
        host_packed, *layer = _create_packed_layer(int4_scheme, 1, generator, device)
        expected = reference.linear(x[:3], host_packed, OUT_CHANNELS)
        error = OPS.linear(x[:3].half().to(device), *layer).cpu() - expected
        return all(matches) and bool(error.abs().max() < 0.01 * expected.abs().max())
