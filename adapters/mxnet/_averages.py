"""An fp32 average of a trainer's masters. The kernels move it where there is a gradient, and this elsewhere."""

from collections.abc import Container, Mapping, Sequence

import numpy as np
from mxnet import nd
from mxnet.ndarray import NDArray

from mpcore.mxnet._modules import is_buffer
from mpcore.mxnet._weight import Weight


class Averages:
    """They follow the first context. Each starts at its first step, so that weights loaded after `wrap` count."""

    def __init__(self, weights: Sequence[Weight], decay: float | None, earlier: Mapping[int, NDArray | None]) -> None:
        self._weights, self.decay = weights, decay
        self.arrays: dict[int, NDArray] = {}  # By place in the trainer.
        for place, average in earlier.items():
            self.replace(place, average)

    @property
    def rate(self) -> float:
        return 0.0 if self.decay is None else 1 - self.decay

    @property
    def places(self) -> list[int]:
        """Those of the parameters that have an average, or will from their next step."""
        parameters = enumerate(weight.parameter for weight in (self._weights if self.decay is not None else ()))
        return [k for k, p in parameters if k in self.arrays or (p.grad_req != "null" and not is_buffer(p))]

    def value(self, place: int) -> NDArray:
        """A copy of the average, or of the master if it has yet to start."""
        return self.arrays[place].copy() if place in self.arrays else self._weights[place].value()

    def replace(self, place: int, average: NDArray | None) -> None:
        """Without an `average`, it starts again."""
        self.arrays.pop(place, None)
        if average is not None and self.decay is not None:
            self.arrays[place] = average

    def placed(self, place: int) -> NDArray:
        """The average itself, which a load or a move may have left on another context than its parameter's."""
        array = self._weights[place].parameter._data[0]
        dtype = np.promote_types(array.dtype, np.float32)
        self.arrays[place] = self.arrays[place].as_in_context(array.context).astype(dtype, copy=False)
        return self.arrays[place]

    def start(self) -> None:
        """Before an update."""
        for place in self.places:
            if (weight := self._weights[place]).parameter._data:
                self.arrays[place] = self.placed(place) if place in self.arrays else weight.value()

    def follow(self, moved: Container[int]) -> None:
        """After an update, whose kernels have `moved` some already."""
        for place, average in self.arrays.items():
            if place not in moved and self._weights[place].parameter._data:
                master = self._weights[place].value()  # A bias may mask with -inf.
                average += nd.where(master == average, nd.zeros_like(master), master - average) * self.rate
