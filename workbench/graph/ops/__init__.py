"""Typed calls to the workbench operators. Only these classes know the argument order and encoding.

The operators take all weights as inputs, so one graph runs every model of the same structure.
"""

from workbench.graph.ops import attention, images, kv_cache, linear  # noqa: F401 - registration
