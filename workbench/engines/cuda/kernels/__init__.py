"""Triton kernels, each with the function that launches it. A launch never waits for the GPU."""

from workbench.engines.cuda.kernels import batched, gemm, images, lookup, rows

__all__ = ["batched", "gemm", "images", "lookup", "rows"]
