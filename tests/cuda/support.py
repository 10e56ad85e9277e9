import copy

import torch

import workbench as wb


def quantize_on_both_engines(model, device, qconfig="dynamic", calibration=None):
    """Return models with equal state dicts, on the CPU reference engine and the cuda engine."""
    reference_model = wb.quantize(model, qconfig, calibration=calibration, engine="reference")
    device_batches = move_tensors(device, calibration)
    q = wb.quantize(
        copy.deepcopy(model).to(device), qconfig, calibration=device_batches, engine="cuda"
    )
    q.load_state_dict(reference_model.state_dict())
    return reference_model, q


def move_tensors(device, tree):
    return torch.utils._pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), tree)


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual.cpu(), expected, atol=0, rtol=0, equal_nan=True)
