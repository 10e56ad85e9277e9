"""Properties of the GPUs to emulate, from the CUDA programming guide."""

from workbench.engines.cuda.gpu import GpuProperties

A100 = GpuProperties("A100", (8, 0), 108, 163 * 1024)
RTX_4090 = GpuProperties("RTX 4090", (8, 9), 128, 99 * 1024)
H100 = GpuProperties("H100", (9, 0), 132, 227 * 1024)
FOUR_SM_H100 = H100._replace(sm_count=4)  # on which small layers get large tiles
B200 = GpuProperties("B200", (10, 0), 148, 227 * 1024)
RTX_5090 = GpuProperties("RTX 5090", (12, 0), 170, 99 * 1024)
