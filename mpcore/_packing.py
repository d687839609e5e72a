"""Whole 8-bit slots on the host: flat codes and tops, a piece at a time so that the temporaries stay small."""

from collections.abc import Callable, Iterator

import numpy as np

from mpcore import _encodings
from mpcore._dtypes import Array
from mpcore._encodings import BLOCK, HALF_TURN

_PIECE = 1 << 16


def blocks_in(size: int) -> int:
    return -(-size // BLOCK)


def pack(values: Array, window: str, phases: Callable[[Array], Array] | None = None) -> tuple[Array, Array]:
    """Flat fp32 values, or bf16's bits, as codes and tops. They round to the nearest, or at each element's phase."""
    codes, tops = np.empty(len(values), np.uint8), np.empty(blocks_in(len(values)), np.uint8)
    for piece, of_tops in _pieces(len(values)):
        blocks = _blocks(values[piece])
        blocks = blocks if blocks.dtype == np.float32 else (blocks.astype(np.int32) << 16).view(np.float32)
        elements = np.arange(piece.start, piece.start + blocks.size).astype(np.int32).reshape(blocks.shape)
        made, tops[of_tops] = _encodings.encode(blocks, phases(elements) if phases else HALF_TURN, window, np)
        codes[piece] = made.reshape(-1)[: piece.stop - piece.start]
    return codes, tops


def unpack(codes: Array, tops: Array, window: str) -> Array:
    """The bits of the bf16 values."""
    bits = np.empty(len(codes), np.uint16)
    for piece, of_tops in _pieces(len(codes)):
        values = _encodings.decode(_blocks(codes[piece]), tops[of_tops], window, np)
        bits[piece] = values.view(np.uint32).reshape(-1)[: piece.stop - piece.start] >> 16
    return bits


def _pieces(size: int) -> Iterator[tuple[slice, slice]]:
    for start in range(0, size, _PIECE):
        yield slice(start, min(start + _PIECE, size)), slice(start // BLOCK, (start + _PIECE) // BLOCK)


def _blocks(piece: Array) -> Array:
    return (np.pad(piece, (0, -len(piece) % BLOCK)) if len(piece) % BLOCK else piece).reshape(-1, BLOCK)
