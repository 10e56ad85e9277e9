"""The torch-int API on the workbench kernels. docs/migrating.md lists the differences."""

from workbench.torch_int import functional, nn
from workbench.torch_int._CUDA import (
    bmm_s8t_s8n_f32t,
    bmm_s8t_s8n_s8t,
    bmm_s8t_s8n_s32t,
    dq_add_layernorm_q,
    linear_a8_w8_b8_o8,
    linear_a8_w8_b32_o32,
    linear_a8_w8_b32_o32_with_scaling,
    linear_a8_w8_bfp32_ofp32,
    linear_relu_a8_w8_b8_o8,
)

__all__ = [
    "bmm_s8t_s8n_f32t",
    "bmm_s8t_s8n_s8t",
    "bmm_s8t_s8n_s32t",
    "dq_add_layernorm_q",
    "functional",
    "linear_a8_w8_b8_o8",
    "linear_a8_w8_b32_o32",
    "linear_a8_w8_b32_o32_with_scaling",
    "linear_a8_w8_bfp32_ofp32",
    "linear_relu_a8_w8_b8_o8",
    "nn",
]
