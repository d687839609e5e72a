"""MXNet's operators, with the products among them run in another dtype. A layer gets these as its `F`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import mxnet as mx

from mpcore.mxnet._tensors import converted

_PRODUCTS = ("FullyConnected", "Convolution", "Deconvolution", "RNN")
_NUMPY_PRODUCTS = ("fully_connected", "convolution", "deconvolution", "rnn")
# Taken now, because a later `amp.init()` replaces them by ones that choose their own dtype.
_ORIGINALS = {(module, name): getattr(module, name) for module in (mx.nd, mx.sym) for name in _PRODUCTS}


class Operators:
    """Operands are converted to each of `dtypes` in turn, and results go back the same way, to fp32.

    A `tag` keeps a graph from merging the casts of several uses of one weight.
    """

    def __init__(self, module: Any, dtypes: Sequence[str], tag: str | None) -> None:
        self._module, self._dtypes, self._tag = module, dtypes, tag

    def __getattr__(self, name: str) -> Any:
        if name == "npx":
            return Operators(self._module.npx, self._dtypes, self._tag)
        found = _ORIGINALS.get((self._module, name)) or getattr(self._module, name)
        return partial(self._run, found) if name in _PRODUCTS or name in _NUMPY_PRODUCTS else found

    def _run(self, operator: Callable[..., Any], *args: Any, **options: Any) -> Any:
        if not self._dtypes:
            return operator(*args, **options)
        count = len(args) - bool(options.get("use_sequence_length"))  # Lengths come last, and are no operand.
        inward = partial(converted, dtypes=self._dtypes, tag=self._tag)
        result = operator(*inward(args[:count]), *args[count:], **inward(options))
        if isinstance(result, mx.sym.Symbol) and (outputs := len(result.list_outputs())) > 1:
            result = [result[index] for index in range(outputs)]
        return converted(result, [*self._dtypes[-2::-1], "float32"])
