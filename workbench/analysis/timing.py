"""Interleaved timing, so that background load affects all candidates equally."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

import torch

from workbench.core.progress import track_progress

Call = Callable[[], object]
Samples = dict[str, tuple[float, ...]]

ROUND_COUNT = 6
WARMUP_CALL_COUNT = 3  # before a capture, since the first calls may compile or allocate
CPU = torch.device("cpu")
COOLDOWN_SECONDS = 0.03  # lets the previous candidate's spin-waiting threads go to sleep


@contextmanager
def use_thread_count(thread_count: int) -> Iterator[None]:
    previous_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


def _measure_cpu_ms(call: Call) -> float:
    start = time.perf_counter()
    call()
    return 1e3 * (time.perf_counter() - start)


def _measure_device_ms(device: torch.device, call: Call) -> float:
    """Time `call` with device events, since kernel launches are asynchronous."""
    stream = torch.accelerator.current_stream(device)
    start, end = (torch.Event(device, enable_timing=True) for _ in range(2))
    stream.synchronize()
    start.record(stream)
    call()
    end.record(stream)
    end.synchronize()
    return start.elapsed_time(end)


def capture_cuda_graph(call: Call, device: torch.device) -> Call:
    """Return a function that replays the kernels of `call` from a CUDA graph, without Python."""
    with torch.cuda.device(device):
        graph, side_stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(side_stream):
            for _ in range(WARMUP_CALL_COUNT):
                call()
            with torch.cuda.graph(graph, stream=side_stream):
                result = call()

    # The default argument keeps the input tensors of `call` alive, since the graph reads them.
    def replay_graph(_call: Call = call) -> object:
        graph.replay()
        return result

    return replay_graph


def _collect_samples(
    call: Call, seconds: float, cooldown_seconds: float, device: torch.device
) -> list[float]:
    measure_ms = _measure_cpu_ms if device.type == "cpu" else partial(_measure_device_ms, device)
    time.sleep(cooldown_seconds)
    call()
    samples: list[float] = []
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline or not samples:
        samples.append(measure_ms(call))
    return samples


def run_interleaved(
    calls: Mapping[str, Call],
    seconds: float,
    threads: Mapping[str, int] | None = None,
    cooldown_seconds: float = COOLDOWN_SECONDS,
    device: torch.device = CPU,
) -> Iterator[Samples]:
    """Yield each candidate's accumulated samples in ms after every round, outside the timing."""
    samples: Samples = dict.fromkeys(calls, ())
    for _ in track_progress(range(ROUND_COUNT), "Benchmark"):
        for name, call in calls.items():
            with use_thread_count((threads or {}).get(name) or torch.get_num_threads()):
                samples[name] += tuple(
                    _collect_samples(
                        call, seconds / ROUND_COUNT / len(calls), cooldown_seconds, device
                    )
                )
        yield dict(samples)
