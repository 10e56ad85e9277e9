"""Modules, whose state dicts have torch-int's keys."""

from workbench.torch_int.nn.bmm import BMM_S8T_S8N_F32T, BMM_S8T_S8N_S8T, BMM_S8T_S8N_S32T
from workbench.torch_int.nn.fused import DQ_Add_LayerNorm_Q, LayerNormQ
from workbench.torch_int.nn.linear import (
    W8A8B8O8Linear,
    W8A8B8O8LinearReLU,
    W8A8B32O32Linear,
    W8A8B32O32LinearWithoutScaling,
    W8A8BFP32OFP32Linear,
    W8A16Linear,
    W8FakeA8Linear,
)

__all__ = [
    "BMM_S8T_S8N_F32T",
    "BMM_S8T_S8N_S8T",
    "BMM_S8T_S8N_S32T",
    "DQ_Add_LayerNorm_Q",
    "LayerNormQ",
    "W8A8B8O8Linear",
    "W8A8B8O8LinearReLU",
    "W8A8B32O32Linear",
    "W8A8B32O32LinearWithoutScaling",
    "W8A8BFP32OFP32Linear",
    "W8A16Linear",
    "W8FakeA8Linear",
]
