"""An fp32 twin of an fp16 weight that one backward pass reaches many times, as in a loop over time steps.

MXNet sums a variable's gradients in its own dtype. A cast that the uses shared would not do: the first backward pass
frees it, under the feet of any other graph. So the twin is a variable too.
"""

import mxnet as mx
from mxnet.ndarray import NDArray

from mpcore._signals import signals_held
from mpcore.mxnet._tensors import classic, widened

FLAG = NDArray._fresh_grad  # A backward pass sets it on each variable that it reaches.
USES = 16  # So many terms may be summed in fp16, which costs a few of its roundings. The later ones go to the twin.


class Twin:
    def __init__(self, weight: NDArray, grad_req: str) -> None:
        self._weight, self._adds = weight, grad_req == "add"
        with mx.autograd.pause():
            self._array = widened(weight)
            self._sum = mx.nd.zeros_like(self._array)
        mx.autograd.mark_variables(self._array, self._sum, grad_req)

    def read(self) -> NDArray:
        with mx.autograd.pause():
            classic(self._weight).copyto(self._array)
        return self._array.as_np_ndarray() if isinstance(self._weight, mx.np.ndarray) else self._array

    def hand_over(self, gradient: NDArray) -> None:
        """Make it seem that the passes which reached the twin have reached the weight, whose `gradient` this is."""
        if FLAG.fget(self._array):
            with signals_held(), mx.autograd.pause():
                if self._adds or FLAG.fget(self._weight):
                    self._sum += widened(gradient)
                self._sum.copyto(classic(gradient))
                self._sum[:] = 0
                FLAG.fset(self._weight, True)
                FLAG.fset(self._array, False)
