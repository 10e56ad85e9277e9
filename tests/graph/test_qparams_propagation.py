"""The rules that choose a tensor's qparams from the requests of its consumers."""

from functools import partial

import pytest
from torch.fx import Graph

from workbench.graph.qparams_propagation import Use, propagate_qparams

create_shareable_use = partial(Use, is_shareable=True)
create_forwarded_use = partial(Use, is_shareable=True, is_forwarded=True)
# Each case lists the consumers in graph order, and then the expected qparams or None for float.
CASES = {
    "no request": ([Use], None),
    "sole consumer": ([partial(Use, qparams="a")], "a"),
    "unshareable with another consumer": ([partial(Use, qparams="a"), Use], None),
    "shareable with another consumer": ([partial(create_shareable_use, qparams="a"), Use], "a"),
    "shareable over unshareable": (
        [partial(Use, qparams="a"), partial(create_shareable_use, qparams="b")],
        "b",
    ),
    "float consumer": (
        [partial(create_shareable_use, qparams="a"), partial(Use, requires_float=True)],
        None,
    ),
    "first direct request": ([partial(create_shareable_use, qparams=name) for name in "ab"], "a"),
    "last forwarded request": ([partial(create_forwarded_use, qparams=name) for name in "ab"], "b"),
    "direct over forwarded": (
        [
            partial(create_forwarded_use, qparams="a"),
            partial(create_shareable_use, qparams="b"),
            partial(create_forwarded_use, qparams="c"),
        ],
        "b",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_tensor_gets_qparams_of_preferred_consumer(case):
    use_factories, expected = CASES[case]
    graph = Graph()
    x = graph.placeholder("x")
    uses = {graph.call_function(abs, (x,)): [create_use(x)] for create_use in use_factories}
    chosen_qparams = propagate_qparams(graph, lambda node, demand: uses.get(node, []))
    assert chosen_qparams == ({} if expected is None else {x: expected})
