"""The sliding window of a convolution or a pooling operator."""

from collections.abc import Sequence
from typing import NamedTuple, Self


class WindowAxis(NamedTuple):
    kernel_size: int = 1
    stride: int = 1
    dilation: int = 1
    padding_before: int = 0
    padding_after: int = 0

    @property
    def receptive_field(self) -> int:
        return self.dilation * (self.kernel_size - 1) + 1

    def get_output_size(self, input_size: int) -> int:
        padded_size = input_size + self.padding_before + self.padding_after
        return (padded_size - self.receptive_field) // self.stride + 1

    def get_min_input_size(self, output_size: int) -> int:
        """Invert `get_output_size`, which gives a transposed convolution's output size."""
        padded_size = (output_size - 1) * self.stride + self.receptive_field
        return padded_size - self.padding_before - self.padding_after

    def add_padding(self, before: int, after: int) -> Self:
        return self._replace(
            padding_before=self.padding_before + before, padding_after=self.padding_after + after
        )


class Window(NamedTuple):
    """A 2-D window. A 1-D one has the default `height`. Each property is (height, width)."""

    height: WindowAxis = WindowAxis()
    width: WindowAxis = WindowAxis()

    @classmethod
    def from_list(cls, window_params: Sequence[int]) -> Self:
        return cls(WindowAxis(*window_params[:5]), WindowAxis(*window_params[5:]))

    def to_list(self) -> list[int]:
        """Serialize as the `slides` argument of the workbench operators."""
        return [*self.height, *self.width]

    @property
    def kernel_size(self) -> list[int]:
        return [axis.kernel_size for axis in self]

    @property
    def stride(self) -> list[int]:
        return [axis.stride for axis in self]

    @property
    def dilation(self) -> list[int]:
        return [axis.dilation for axis in self]

    @property
    def padding_before(self) -> list[int]:
        return [axis.padding_before for axis in self]

    @property
    def padding_after(self) -> list[int]:
        return [axis.padding_after for axis in self]

    @property
    def tap_count(self) -> int:
        return self.height.kernel_size * self.width.kernel_size

    @property
    def pad_sizes(self) -> tuple[int, int, int, int]:
        """Left, right, top and bottom, as torch.nn.functional.pad takes them."""
        height, width = self
        return (
            width.padding_before,
            width.padding_after,
            height.padding_before,
            height.padding_after,
        )
