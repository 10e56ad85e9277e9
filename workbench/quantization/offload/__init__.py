"""Quantization of a model whose weights stay on disk, resumable after an interruption."""
