"""Tile sizes, from the GEMM shape and the GPU's properties. Nothing is tuned at run time."""

from functools import lru_cache
from typing import NamedTuple

from workbench.engines.cuda.gpu import HOPPER, GpuProperties

MAX_MEMORY_BOUND_M = 32  # up to this m, reading the weights dominates the time
MIN_INT8_BLOCK_K = 32  # of a tensor-core instruction
MIN_LARGE_K = 2048  # from this k, the epilogue is a small share of a tile's time
RESERVED_BYTES = 2048  # of shared memory, for barriers


class Tile(NamedTuple):
    block_m: int
    block_n: int
    block_k: int  # in bytes of a weight row
    warp_count: int
    stage_count: int
    uses_descriptors: bool = False  # whether Hopper's TMA loads the operands


def round_up_to_power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _count_tiles(m: int, n: int, shape: tuple[int, int]) -> int:
    return -(-m // shape[0]) * -(-n // shape[1])


def _choose_stage_count(stage_bytes: int, capacity: int) -> int:
    return max(2, min(4, (capacity - RESERVED_BYTES) // stage_bytes))


def _choose_memory_bound_block_n(n: int, properties: GpuProperties) -> int:
    """Return a block_n small enough that every SM loads weights, with no split-K reduction."""
    return next((size for size in (64, 32) if n >= 2 * size * properties.sm_count), 16)


@lru_cache(4096)
def choose_int8_tile(m: int, n: int, k: int, batch_size: int, properties: GpuProperties) -> Tile:
    """Choose the tile for `batch_size` GEMMs whose operands are both int8."""
    max_block_k = max(round_up_to_power_of_two(k), MIN_INT8_BLOCK_K)
    if m <= MAX_MEMORY_BOUND_M:
        block_m = max(round_up_to_power_of_two(m), 16)
        block_n = _choose_memory_bound_block_n(n * batch_size, properties)
        block_k = min(max_block_k, 512 if block_m == block_n == 16 else 256)
        stage_count = _choose_stage_count(
            (block_m + block_n) * block_k, properties.shared_memory_bytes
        )
        return Tile(block_m, block_n, block_k, min(block_n // 8, 4), stage_count)

    shapes = [(128, 256)] if properties.capability == HOPPER and k >= MIN_LARGE_K else []
    shapes += [(128, 128), (128, 64), (64, 64)]
    # Take the largest shape that is more than half filled and leaves few SMs idle.
    block_m, block_n = next(
        (
            shape
            for shape in shapes
            if 2 * m > shape[0]
            and 2 * n > shape[1]
            and batch_size * _count_tiles(m, n, shape) >= 0.9 * properties.sm_count
        ),
        (64, 32),
    )
    # Triton waits for each int8 wgmma, so smaller programs share an SM to hide that latency.
    shared_bytes = properties.shared_memory_bytes
    capacity, warp_count = (shared_bytes, 8) if block_n == 256 else (shared_bytes // 2, 4)
    fits_three_stages = _choose_stage_count((block_m + block_n) * 128, capacity) >= 3
    block_k = min(max_block_k, 128 if fits_three_stages else 64)
    stage_count = max(_choose_stage_count((block_m + block_n) * block_k, capacity), 3)
    return Tile(block_m, block_n, block_k, warp_count, stage_count, properties.capability >= HOPPER)


@lru_cache(4096)
def choose_float_tile(m: int, n: int, k: int, input_bytes: int, properties: GpuProperties) -> Tile:
    """Choose the tile for a weight-only GEMM that reads `input_bytes` of input per weight byte."""
    if m <= MAX_MEMORY_BOUND_M:
        block_m = max(round_up_to_power_of_two(m), 16)
        block_n = _choose_memory_bound_block_n(n, properties)
        block_k, warp_count = 512 // input_bytes, min(block_n // 8, 4)
    else:
        is_large = m > 64 and _count_tiles(m, n, (128, 128)) >= properties.sm_count
        block_m = block_n = 128 if is_large and input_bytes <= 4 else 64
        block_k, warp_count = max(128 // input_bytes, 16), block_m // 16
    block_k = min(block_k, max(round_up_to_power_of_two(k), 16))
    stage_bytes = (block_m * input_bytes + block_n) * block_k
    stage_count = _choose_stage_count(stage_bytes, properties.shared_memory_bytes // 2)
    return Tile(block_m, block_n, block_k, warp_count, stage_count)
