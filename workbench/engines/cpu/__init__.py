"""The engines that run on the compiled C++ kernels."""
