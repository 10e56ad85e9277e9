"""Fused dequantization, residual addition and layer norm."""

from workbench.torch_int._CUDA import dq_add_layernorm, dq_add_layernorm_q

__all__ = ["dq_add_layernorm", "dq_add_layernorm_q_cpp", "dq_add_layernorm_q_py"]

dq_add_layernorm_q_cpp = dq_add_layernorm_q_py = dq_add_layernorm_q
