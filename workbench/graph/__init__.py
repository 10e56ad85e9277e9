"""Tracing a model to an ATen graph, and the passes that rewrite that graph."""

from workbench.graph import ops  # noqa: F401 - registers the fused operators' fake kernels
