"""`workbench bench --engine cuda` on small shapes. The measured times are not checked."""

import json
import logging
from types import SimpleNamespace

import pytest
import torch

from tests.runtime.models import SMALL_CONFIG
from workbench.analysis import timing
from workbench.bench import cuda
from workbench.cli.main import main


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_bench_reports_every_candidate(device, monkeypatch, tmp_path):
    small_config = {
        **SMALL_CONFIG,
        "num_hidden_layers": 1,
        "num_key_value_heads": 4,
        "use_cache": False,
    }
    monkeypatch.setattr(cuda, "LINEAR_SHAPES", [(1, 16, 64), (20, 16, 64)])
    monkeypatch.setattr(cuda, "COLD_WEIGHT_BYTES", 1024)
    monkeypatch.setattr(cuda, "TRANSFORMER_CASES", {"xlm-roberta": (small_config, (1, 4))})
    monkeypatch.setattr(
        cuda, "PEER_FACTORIES", {"torchao": lambda model: model, "bitsandbytes": None}
    )
    monkeypatch.setattr(cuda, "_compile_model", lambda model, **_: model)
    monkeypatch.setattr(timing, "ROUND_COUNT", 1)
    monkeypatch.setattr(logging, "disable", lambda level: None)
    if device == "cpu":
        monkeypatch.setattr(cuda, "capture_cuda_graph", lambda call, device: call)
    main(["bench", "--engine", "cuda", "--seconds", "0.01", "--json", str(tmp_path / "out")])
    *linears, mean, model = json.loads((tmp_path / "out").read_text())["results"]
    assert len(linears) == 2
    for line in (*linears, model):
        assert line["ms"].keys() >= {"bfloat16", "workbench", "torchao"}
        assert line["sqnr_db"]["workbench"] > 30
        assert list(line["left_out"]) == ["bitsandbytes"]
    assert list(mean["ms"]) == ["workbench", "bfloat16", "the better peer"]


def test_gpu_timing_uses_device_events(monkeypatch):
    log = []

    def create_event(device, enable_timing):
        return SimpleNamespace(
            record=lambda stream: log.append("record"),
            synchronize=lambda: log.append("wait"),
            elapsed_time=lambda end: 0.25,
        )

    monkeypatch.setattr(torch, "Event", create_event)
    stream = SimpleNamespace(synchronize=log.clear)
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda device: stream)
    calls = {"layer": lambda: log.append("launch")}
    samples = next(
        timing.run_interleaved(calls, 0, cooldown_seconds=0, device=torch.device("cuda"))
    )
    assert (samples, log) == ({"layer": (0.25,)}, ["record", "launch", "record", "wait"])
