"""Attention that reads its heads where the projections wrote them."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from torch import Tensor

from workbench.graph.ops.base import OpCall, Operand, register_fake_kernel
from workbench.graph.ops.linear import parse_optional_norm, serialize_optional_norm
from workbench.graph.ops.params import Norm


class HeadLayout(NamedTuple):
    """An operand is [batch, heads, positions, size], or columns of [batch, positions, width]."""

    query_head_count: int
    key_head_count: int
    key_size: int
    value_size: int
    # The first column of each operand that has three axes.
    query_column: int = 0
    key_column: int = 0
    value_column: int = 0

    @property
    def columns(self) -> tuple[int, int, int]:
        return self.query_column, self.key_column, self.value_column

    @property
    def output_width(self) -> int:
        return self.query_head_count * self.value_size

    def with_columns(self, query_column: int, key_column: int, value_column: int) -> Self:
        return self._replace(
            query_column=query_column, key_column=key_column, value_column=value_column
        )

    def allocate_output(self, query: Tensor) -> Tensor:
        return query.new_empty(query.shape[0], query.shape[-2], self.output_width)


@register_fake_kernel
@dataclass(frozen=True)
class Attention(OpCall):
    """The result is [batch, positions, heads * value_size]."""

    op_name = "attention"

    query: Operand
    key: Operand
    value: Operand
    mask: Operand | None
    layout: HeadLayout
    scale: float
    is_causal: bool

    @classmethod
    def from_arguments(cls, *arguments: Any) -> Self:
        query, key, value, mask, layout, scale, is_causal = arguments
        return cls(query, key, value, mask, HeadLayout(*layout), scale, is_causal)

    def to_arguments(self) -> tuple[Any, ...]:
        operands = self.query, self.key, self.value, self.mask
        return *operands, list(self.layout), self.scale, self.is_causal

    def create_fake_output(self) -> Tensor:
        return self.layout.allocate_output(self.query)


@register_fake_kernel
@dataclass(frozen=True)
class SelfAttention(OpCall):
    """`Project`, then `Attention` on columns of its concatenated outputs."""

    op_name = "self_attention"

    x: Operand
    packed: list[Operand]
    norm: Norm | None
    mask: Operand | None
    layout: HeadLayout
    scale: float
    is_causal: bool

    @classmethod
    def from_arguments(cls, *arguments: Any) -> Self:
        x, packed, *norm, mask, layout, scale, is_causal = arguments
        return cls(
            x, packed, parse_optional_norm(*norm), mask, HeadLayout(*layout), scale, is_causal
        )

    def to_arguments(self) -> tuple[Any, ...]:
        projection = self.x, self.packed, *serialize_optional_norm(self.norm)
        return *projection, self.mask, list(self.layout), self.scale, self.is_causal

    def create_fake_output(self) -> Tensor:
        return self.layout.allocate_output(self.x)
