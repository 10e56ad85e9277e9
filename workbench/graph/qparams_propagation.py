"""Decides which tensors can stay quantized between layers, for both fusion and export.

A static layer quantizes its input with known qparams. If the producer of that input writes it with
the same qparams, no rounding step is added and no float tensor is stored. So each consumer's
qparams are passed back through the graph. The callers supply what each operator does with them.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from torch.fx import Graph, Node


@dataclass(frozen=True)
class Use[Q]:
    """One consumer's read of `tensor`."""

    tensor: Node
    qparams: Q | None = None  # requested by the consumer; None accepts any
    # Whether `qparams` cover the tensor's full range. If not, no other consumer can accept them.
    is_shareable: bool = False
    is_forwarded: bool = False  # from a later consumer, through a cat or a pool for example
    requires_float: bool = False


@dataclass
class Demand[Q]:
    """All uses of one tensor, from the last consumer to the first."""

    uses: list[Use[Q]] = field(default_factory=list)

    @property
    def chosen_use(self) -> Use[Q] | None:
        """The use whose qparams the tensor is stored with, or None if it must stay in float."""
        if any(use.requires_float for use in self.uses):
            return None
        requests = [
            use
            for use in self.uses
            if use.qparams is not None and (use.is_shareable or len(self.uses) == 1)
        ]
        direct_requests = [use for use in requests if not use.is_forwarded]
        return direct_requests[-1] if direct_requests else next(iter(requests), None)

    @property
    def qparams(self) -> Q | None:
        return use.qparams if (use := self.chosen_use) else None


def propagate_qparams[Q](
    graph: Graph, get_uses: Callable[[Node, Demand[Q]], Iterable[Use[Q]]]
) -> dict[Node, Q]:
    """Return the qparams of each tensor that can be stored quantized.

    `get_uses` is called on each node from the last to the first, with the uses of its result.
    """
    demands: dict[Node, Demand[Q]] = defaultdict(Demand)
    for node in reversed(graph.nodes):
        for use in get_uses(node, demands[node]):
            demands[use.tensor].uses.append(use)
    choices = ((node, demand.qparams) for node, demand in demands.items())
    return {node: qparams for node, qparams in choices if qparams is not None}
