"""Saving and loading quantized models, in the native format and in third-party formats."""
