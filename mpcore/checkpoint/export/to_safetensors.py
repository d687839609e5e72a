"""Plain weights under PyTorch's names, as `from_pretrained` and `safetensors.torch.load_file` read them."""

import struct
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from mpcore._dtypes import Array, narrow, widen
from mpcore._errors import CheckpointError, listing, show
from mpcore.checkpoint import container
from mpcore.checkpoint.export import to_torch
from mpcore.checkpoint.export.output import Output, Piecewise
from mpcore.checkpoint.foreign import evidence
from mpcore.checkpoint.foreign.request import Request
from mpcore.checkpoint.schema import Contents
from mpcore.checkpoint.tensor import CARRIERS, Stored

FRAMEWORK = "torch"
SUFFIXES = ("",)
_TAGS = {"fp32": "F32", "fp16": "F16", "bf16": "BF16"}
_PIECE = 1 << 17  # Elements. Temporaries of this size stay in the cache.


def weights_alone(contents: Contents, request: Request) -> Contents:
    """With the masters, or the averages."""
    average = request.hints.average
    averages = {name: x for saved in contents.optimizers[::-1] for name, x in saved.averages.items() if average}
    if average and not averages:
        raise CheckpointError("--average: the run kept no averages. Leave the option out for the masters.")
    trained = (name for saved in contents.optimizers for name in saved.state)
    if average and (others := [name for name in trained if name not in averages]):
        request.note("approximate", f"{listing(others, 3)} have no averages, so their masters are written.")
    weights = {name: replace(x, tensor=averages.get(name, x.tensor)) for name, x in contents.weights.items()}
    return replace(contents, weights=weights, optimizers=[])


def outputs(contents: Contents, request: Request) -> list[Output]:
    """Buffers keep their dtypes. A tied weight is written under each name, as loaders differ in the one they want."""
    dtype = request.hints.dtype or "fp32"
    exact = ("F32", *evidence.HALF) if dtype == "fp32" else (_TAGS[dtype],)
    if any(x.tensor.dtype in evidence.FLOATS and x.tensor.dtype not in exact for x in contents.weights.values()):
        request.note("approximate", f"The weights are rounded to {dtype}.")
    weights = {name: replace(x, tensor=_cast(name, x.tensor, dtype)) for name, x in contents.weights.items()}
    tensors = container.ordered(to_torch.tensors_of(weights | contents.buffers, contents.framework))
    if contents.framework == FRAMEWORK and (states := contents.native.get("modules")):
        request.note("approximate", f"safetensors has no place for {listing(states, 3)}, which is left out.")
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, x in tensors.items():
        header[name] = {"dtype": x.dtype, "shape": x.shape, "data_offsets": (end, end := end + x.nbytes)}
    text = container.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return [Output([struct.pack("<Q", len(text)) + text, *tensors.values()])]


def _cast(name: str, tensor: Stored, dtype: str) -> Stored:
    if tensor.dtype not in evidence.FLOATS or tensor.dtype == _TAGS[dtype]:
        return tensor

    def pieces() -> Iterator[Array]:
        flat = tensor.fetch().reshape(-1)
        for start in range(0, flat.size, _PIECE):
            values = widen(piece, "bf16") if (piece := flat[start : start + _PIECE]).dtype == np.uint16 else piece
            with np.errstate(all="ignore"):
                bits = narrow(values.astype(np.float32, copy=False), dtype)
            if (infinite := np.isinf(widen(bits, dtype))).any() and (lost := infinite & np.isfinite(values)).any():
                raise CheckpointError(
                    f"{show(name)} has a value of {values[lost][0]:.6g}, which is beyond the range of {dtype}. "
                    + ("Pass --dtype bf16 or fp32." if dtype == "fp16" else "Mend the weight, or pass a wider --dtype.")
                )
            yield bits.view(CARRIERS[_TAGS[dtype]])

    return Piecewise.of(_TAGS[dtype], tensor.shape, pieces)
