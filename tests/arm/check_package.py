"""Compare saved models on aarch64 torch with the same models on the host."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils._pytree import tree_leaves
from transformers import LlamaForCausalLM

import workbench as wb
from tests.arm import workload
from tests.arm.machine import IS_NATIVE, QEMU_CPUS, run_python_on_arm
from tests.runtime.models import FeatureNet, build_bert, build_llama
from tests.support import compute_sqnr_db, get_shared_path
from tests.zoo import AllLayersModel, create_batch

LAYERS = {
    "linear": (lambda: nn.Linear(150, 83), [(1, 150), (3, 150), (61, 150)]),
    "deep linear": (lambda: nn.Linear(1100, 20), [(1, 1100), (7, 1100)]),
    "conv": (lambda: nn.Conv2d(5, 70, 3, padding=1), [(2, 5, 7, 9)]),
    "grouped conv": (lambda: nn.Conv2d(12, 6, (1, 2), stride=2, groups=3), [(2, 12, 7, 9)]),
    "depthwise conv": (lambda: nn.Conv2d(43, 43, 3, groups=43), [(1, 43, 6, 5)]),
}
QCONFIGS = {
    "dynamic": "dynamic",
    "static": "static",
    "asymmetric": wb.QConfig(weight_symmetric=False, alpha=0.5),
}
BIT_EXACT_CASES = {
    f"{layer}, {name}": (layer, qconfig) for layer in LAYERS for name, qconfig in QCONFIGS.items()
} | {f"linear, {name}": ("linear", name) for name in ("weight-only", "int4")}


def iter_cases():
    for name, (layer, qconfig) in BIT_EXACT_CASES.items():
        build_layer, shapes = LAYERS[layer]
        yield name, build_layer(), qconfig, [(torch.randn(shape) + 0.3,) for shape in shapes]
    yield "every layer", AllLayersModel().eval(), "dynamic", [create_batch()]
    yield "fused convolutions", FeatureNet(), "static", [(torch.randn(1, 3, 8, 8),)]
    ids = torch.randint(3, 50, (2, 7))
    yield "fused transformer", build_bert(), "dynamic", [(ids,)]
    yield "fused decoder", LlamaForCausalLM(build_llama().config).eval(), "dynamic", [(ids[:1],)]


@pytest.fixture(scope="module")
def upstream_outputs():
    return load_file(get_shared_path("opt-smoothquant-tiny.expected.safetensors"))


@pytest.fixture(scope="module")
def case_directory(tmp_path_factory, upstream_outputs):
    case_directory, saved_cases = tmp_path_factory.mktemp("models"), {}
    torch.manual_seed(0)
    for name, model, qconfig, batches in iter_cases():
        wb.save(wb.quantize(model, qconfig, calibration=batches), case_directory / name)
        saved_cases[name] = case_directory / name, model, batches
    saved_cases["checkpoint"] = (
        get_shared_path("opt-smoothquant-tiny"),
        None,
        [(upstream_outputs["input_ids"],)],
    )
    torch.save(saved_cases, case_directory / "cases.pt")
    return case_directory


@pytest.fixture(scope="module")
def host_outputs(case_directory):
    # An ARM host has no x86 engine, but tests/kernels checks that all engines are bit-identical.
    return workload.run_cases(
        case_directory, "portable" if IS_NATIVE else "auto", include_fused=True
    )


@pytest.fixture(scope="module")
def arm_results(case_directory):
    process = run_python_on_arm(QEMU_CPUS["i8mm"], "-m", "tests.arm.workload", case_directory)
    assert process.returncode == 0, process.stderr
    return torch.load(case_directory / "results.pt", weights_only=False)


@pytest.fixture(params=QEMU_CPUS)
def arm_outputs(request, arm_results):
    if IS_NATIVE and request.param not in arm_results[1]:
        pytest.skip("not on this CPU")
    return arm_results[1][request.param]


def test_auto_selects_newest_instruction_set(arm_results):
    default_engine, outputs_by_engine = arm_results
    assert default_engine == list(outputs_by_engine)[-1]


@pytest.mark.parametrize("name", BIT_EXACT_CASES)
def test_layer_outputs_are_bit_identical_to_host(host_outputs, arm_outputs, name):
    for expected, actual in zip(host_outputs[name], arm_outputs[name], strict=True):
        assert actual.equal(expected)


def test_smoothquant_checkpoint_matches_upstream_and_host(
    upstream_outputs, host_outputs, arm_outputs
):
    logits, cached, uncached = arm_outputs["checkpoint"]
    assert compute_sqnr_db(upstream_outputs["logits"], logits) >= 45
    assert cached.equal(uncached)
    assert cached.equal(host_outputs["checkpoint"][1])


def test_generated_tokens_match_host(host_outputs, arm_results):
    default_engine, outputs_by_engine = arm_results
    assert outputs_by_engine[default_engine]["fused decoder"].equal(host_outputs["fused decoder"])


@pytest.mark.parametrize("name", ["every layer", "fused convolutions", "fused transformer"])
def test_model_outputs_match_host(host_outputs, arm_results, name):
    """Float sums differ in their last bits between CPUs, which can change a quantized value."""
    default_engine, outputs_by_engine = arm_results
    pairs = zip(
        tree_leaves(host_outputs[name]),
        tree_leaves(outputs_by_engine[default_engine][name]),
        strict=True,
    )
    assert min(compute_sqnr_db(expected, actual) for expected, actual in pairs) >= 45
