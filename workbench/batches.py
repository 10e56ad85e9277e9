"""The public alias of `move_batch`, which the code of a saved GPU run imports."""

from workbench.core.batches import move_batch as moved

__all__ = ["moved"]
