"""Run saved models on the host or on ARM. As a script, save each ARM engine's outputs."""

import sys
import warnings
from pathlib import Path

import torch

import workbench as wb
from workbench.engines.cpu.library import ARM_ENGINE_NAMES


def run_checkpoint(model, ids):
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
    prompt = ids[:1, :9]
    cached, uncached = (
        model.generate(prompt, use_cache=use_cache, **options) for use_cache in (True, False)
    )
    return model(ids).logits, cached, uncached


@torch.no_grad()
def run_cases(case_directory, engine, include_fused):
    """Return outputs by case name. A case is (model path, float skeleton or None, batches)."""
    outputs = {}
    cases = torch.load(case_directory / "cases.pt", weights_only=False)
    for name, (model_path, skeleton, batches) in cases.items():
        if name.startswith("fused") and not include_fused:
            continue
        model = wb.load(model_path, skeleton, engine=engine)
        if name == "checkpoint":
            outputs[name] = run_checkpoint(model, *batches[0])
        elif name == "fused decoder":
            with warnings.catch_warnings(action="error", category=wb.WorkbenchWarning):
                outputs[name] = wb.generate(model, *batches[0], max_new_tokens=6)
        else:
            model = wb.fuse(model) if name.startswith("fused") else model
            outputs[name] = [model(*batch) for batch in batches]
    return outputs


if __name__ == "__main__":
    case_directory = Path(sys.argv[1])
    default_engine = wb.quantize(torch.nn.Linear(4, 4)).engine.name
    engine_names = [
        engine.name
        for engine in wb.engines()
        if engine.available and engine.name in ARM_ENGINE_NAMES
    ]
    # Tracing is slow to emulate, and the code that it adds is the same for all engines.
    outputs_by_engine = {
        name: run_cases(case_directory, name, include_fused=name == default_engine)
        for name in engine_names
    }
    torch.save((default_engine, outputs_by_engine), case_directory / "results.pt")
