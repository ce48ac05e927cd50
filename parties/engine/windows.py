"""The windows that slide over images of rows, channels, height and width."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from parties.engine.ring import Array, Shape

Pair = tuple[int, int]


class Windows(NamedTuple):
    kernel: Pair
    stride: Pair
    padding: Pair

    @classmethod
    def of(cls, *sides: Any) -> "Windows":
        """Each is a pair, or one number for both."""
        return cls(*((side, side) if isinstance(side, int) else (side[0], side[1]) for side in sides))

    def unfold(self, images: Array) -> Array:
        """By row, place down, place across, channel, and then within the window. The padding is zero."""
        if any(self.padding):
            images = np.pad(images, [(0, 0), (0, 0), *((margin, margin) for margin in self.padding)])
        every = sliding_window_view(images, self.kernel, (2, 3))
        return np.moveaxis(every[:, :, :: self.stride[0], :: self.stride[1]], 1, 3)

    def fold(self, windows: Array, shape: Shape) -> Array:
        """The transpose of `unfold`: each value is added to the place that it came from."""
        (down, across), (rows, channels, height, width) = self.padding, shape
        images = np.zeros((rows, height + 2 * down, width + 2 * across, channels), windows.dtype)
        for (top, left), part in zip(self._offsets(), self.parts(windows), strict=True):
            images[:, top :: self.stride[0], left :: self.stride[1]][:, : part.shape[1], : part.shape[2]] += part
        return np.moveaxis(images[:, down : down + height, across : across + width], 3, 1)

    def parts(self, windows: Array) -> Iterator[Array]:
        """The first value of each window, then the second, and so on."""
        return (windows[..., top, left] for top, left in self._offsets())

    def _offsets(self) -> Iterator[tuple[int, ...]]:
        return itertools.product(*map(range, self.kernel))
