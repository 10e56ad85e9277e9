"""wb.generate: text generation with one fused graph and a preallocated KV cache."""

from workbench.generation.loop import generate

__all__ = ["generate"]
