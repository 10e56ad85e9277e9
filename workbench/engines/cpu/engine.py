"""The engines of the C++ kernels, one for each instruction set."""

from dataclasses import replace

import torch
from torch import Tensor

from workbench.core.window import Window
from workbench.engines import reference
from workbench.engines.cpu import library
from workbench.engines.interface import Engine
from workbench.engines.layer_params import QuantizedLayerParams, Scheme
from workbench.engines.packing import pack_params

DESCRIPTIONS = {
    "portable": "standard C++, for any CPU",
    "amx": "has run only on emulated instructions, and passed its self-check here",
    **dict.fromkeys(
        library.ARM_ENGINE_NAMES, "has run only under an emulator, and passed its self-check here"
    ),
}


class CpuEngine(Engine):
    compiled = has_fused_ops = True

    def can_run_on(self, device: torch.device) -> bool:
        return device.type == "cpu"

    def overlap_taps(
        self,
        taps: Tensor,
        bias: Tensor | None,
        groups: int,
        window: Window,
        output_padding: list[int],
        channels_last: bool,
    ) -> Tensor:
        return self.ops.overlap(
            taps, bias, groups, window.to_list(), output_padding, channels_last, self.id
        )

    def run_recurrence(
        self,
        input_gates: Tensor,
        packed: Tensor,
        state: list[Tensor],
        batch_sizes: Tensor | None,
        is_reversed: bool,
    ) -> tuple[Tensor, Tensor]:
        stacked_state = torch.stack(state).float()
        return self.ops.recurrent(
            input_gates.float(), packed, stacked_state, batch_sizes, is_reversed
        )


def run_self_check(engine: Engine) -> bool:
    """Return whether each microkernel matches the reference bitwise on ragged, extreme inputs."""
    generator, n, k = torch.Generator().manual_seed(0), 83, 150
    with torch.device("cpu"):
        x = torch.randn(39, k, generator=generator, dtype=torch.float32)
        x[0] = 1
        for bound in (128, 64, 32, 16):
            weight = torch.randint(-bound, bound, (n, k), generator=generator, dtype=torch.int8)
            weight[0], weight[1] = -bound, bound - 1
            scale = torch.rand(n, 1, generator=generator, dtype=torch.float32)
            params = QuantizedLayerParams(quantized_weight=weight, weight_scale=scale)
            packed = pack_params(params, Scheme(), engine.id)
            for rows in (x[:1], x):
                if not engine.ops.linear(rows, packed, n).equal(reference.linear(rows, packed, n)):
                    return False
    return True


def create_cpu_engine(name: str) -> Engine:
    description = DESCRIPTIONS.get(name, f"uses {library.INSTRUCTIONS_BY_ENGINE[name]}")
    ops = library.OPS or reference.OPS
    engine = CpuEngine(name, True, description, ops, library.get_engine_id(name))
    reason = library.get_unavailable_reason(name)
    if not reason and not run_self_check(engine):
        reason = "it failed its self-check against the reference. Please report this CPU"
    return replace(engine, available=False, reason=reason) if reason else engine
