"""The cuda engine. Only the modules under `kernels` import Triton, on first use."""
