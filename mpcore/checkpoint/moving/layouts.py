"""Rearranging a saved tensor for the live layer: by the meaning of its axes, or as the user says."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from mpcore._dtypes import Array
from mpcore._errors import CheckpointError, listing, show
from mpcore.checkpoint.moving import names
from mpcore.checkpoint.tensor import CARRIERS, Stored

Axes: TypeAlias = tuple[str, ...]
Rearrangement: TypeAlias = Callable[..., Any]

_SPACE = ("d", "h", "w")
_AS_LINEAR = {"index": "out", "feature": "in"}  # An embedding, where it is also an output layer's weight.


class Side(NamedTuple):
    """A tensor in the file or in the model."""

    framework: str
    name: str
    axes: Axes | None

    def known_axes(self, rank: int) -> Axes | None:
        axes = self.axes or (flax_axes(self.name, rank) if self.framework == "jax" else None)
        return axes if axes and len(set(axes)) == len(axes) == rank else None

    @property
    def is_kernel(self) -> bool:
        return self.framework == "jax" and names.split(self.name)[1] == "kernel"


def flax_axes(name: str, rank: int) -> Axes | None:
    """What the axes of a Flax layer's array mean, as far as its name tells."""
    layer, leaf = ["", *name.lower().split(".")][-2:]
    if leaf == "embedding" and rank == 2:
        return ("index", "feature")
    # Three axes may be those of attention as well, and a transposed convolution may be flipped.
    is_convolution = rank in ((3, 4, 5) if "conv" in layer else (4, 5)) and "transpose" not in layer
    if leaf == "kernel" and (rank == 2 or is_convolution):
        return usual_axes("jax", rank)
    return ("out",) if leaf in ("bias", "scale", "mean", "var") and rank == 1 else None


def usual_axes(framework: str, rank: int) -> Axes:
    """Those of the framework's dense layer or convolution."""
    space = _SPACE[5 - rank :]
    return (*space, "in", "out") if framework == "jax" else ("out", "in", *space)


def order(saved: Side, live: Side, shape: tuple[int, ...], *, tied: bool) -> tuple[tuple[int, ...], bool]:
    """The order in which another framework's layer wants the axes, and whether that rests on a custom alone."""
    rank = len(shape)
    theirs, ours = saved.known_axes(rank), live.known_axes(rank)
    same = tuple(range(rank))
    if rank < 2:
        return same, False
    has_jax = "jax" in (saved.framework, live.framework)
    if (known := theirs or ours) is None:
        if saved.is_kernel or live.is_kernel:
            raise _unknown(saved, live, "Flax flips a transposed convolution, and splits the heads of attention")
        return same, False
    if has_jax and rank > 2 and any(axes and axes[0] == "in" for axes in (theirs, ours)):
        raise _unknown(saved, live, "it is a transposed convolution, which Flax may also flip")
    assumed = False
    if theirs is None or ours is None:
        other = live if theirs else saved
        # Only where the shape would fit either way does it fail to test what is assumed.
        either_way = any(shape[a] == shape[b] > 1 for a, b in [(-2, -1) if saved.is_kernel else (0, 1)])
        if other.is_kernel and rank <= 5 and "transpose" not in other.name.lower():
            axes = usual_axes("jax", rank)
        elif "weight" in names.split(other.name)[1] and "index" not in known and has_jax and rank <= 5:
            axes, assumed = usual_axes("torch", rank), either_way
        elif other.is_kernel or (either_way and has_jax and "index" not in known):
            raise _unknown(saved, live, f"the axes of {show(other.name)} are not known")
        else:
            axes = known
        theirs, ours = theirs or axes, ours or axes
    if tied:
        theirs, ours = (tuple(_AS_LINEAR.get(axis, axis) for axis in axes) for axes in (theirs, ours))
    if set(theirs) != set(ours):
        raise _unknown(saved, live, f"it has the axes {listing(theirs)}, and the model's {listing(ours)}")
    return tuple(map(theirs.index, ours)), assumed


def _unknown(saved: Side, live: Side, why: str) -> CheckpointError:
    return CheckpointError(
        f"cannot tell how to lay {show(saved.name)} out as {show(live.name)}: {why}. "
        f"Pass layout={{{show(live.name)}: function}}, from the saved array to the live one."
    )


@dataclass(frozen=True, eq=False)
class Transposed(Stored):
    view: Callable[[], Array]  # The same values, not yet copied into their new order.


class Move:
    """Makes a live tensor of saved ones. The same move serves a weight and each of its slots."""

    is_exact = True  # It only moves elements.
    moves_state = True

    def __init__(self, shape: tuple[int, ...], axes: Sequence[int] | None = None) -> None:
        self.shape, self._axes = shape, axes

    def weight(self, tensors: Sequence[Stored]) -> Stored:
        (tensor,) = tensors
        if tensor.shape == self.shape and list(self._axes or ()) == sorted(self._axes or ()):
            return tensor

        def view() -> Array:
            return tensor.fetch() if self._axes is None else tensor.fetch().transpose(self._axes)

        return Transposed(tensor.dtype, self.shape, lambda: np.asarray(view(), order="C").reshape(self.shape), view)

    def slot(self, tensors: Sequence[Stored]) -> Stored:
        return self.weight(tensors)


class Custom(Move):
    """A user's function. It is tried on stand-ins first, so that it cannot fail halfway through a load."""

    def __init__(self, name: str, function: Rearrangement, shapes: Sequence[tuple[int, ...]]) -> None:
        self._name, self._function, self._shapes = name, function, shapes
        random = np.random.default_rng(0)
        probes = [1 + np.asarray(random.random(shape, np.float32)) for shape in shapes]
        moved = self._call([probe.copy() for probe in probes])
        super().__init__(moved.shape)
        # A function that commutes with squaring does no arithmetic, and one that gives no zero adds no element.
        squared = self._call([probe * probe for probe in probes])
        self.is_exact = bool(moved.all() and np.array_equal(moved * moved, squared))
        self.moves_state = self.is_exact or not (self._on(0).any() or (self._on(1) < 0).any())

    def weight(self, tensors: Sequence[Stored]) -> Stored:
        return self._made(tensors, self._call)

    def slot(self, tensors: Sequence[Stored]) -> Stored:
        """Tensors that are summed, as an RNN's two biases are, had one gradient. So their state is averaged."""

        def averaged(arrays: Sequence[Array]) -> Array:
            shares = self._on(1)
            return np.asarray(self._call(arrays) / np.where(shares == 0, 1, shares))

        return self._made(tensors, self._call if self.is_exact else averaged)

    def _made(self, tensors: Sequence[Stored], make: Callable[[Sequence[Array]], Array]) -> Stored:
        dtype = "F32" if any(tensor.dtype == "BF16" or tensor.dtype != tensors[0].dtype for tensor in tensors) else None
        dtype = dtype or tensors[0].dtype
        return Stored(
            dtype, self.shape, lambda: np.array(make([x.numpy() for x in tensors]), CARRIERS[dtype], order="C")
        )

    def _on(self, value: float) -> Array:
        return self._call([np.full(shape, value, np.float32) for shape in self._shapes])

    def _call(self, arrays: Sequence[Array]) -> Array:
        try:
            result = np.asarray(self._function(*arrays))
            if result.dtype.kind not in "biufc":
                raise TypeError(f"it returned {show(result.tolist(), 60)}")
        except Exception as error:
            raise CheckpointError(
                f"layout[{show(self._name)}]: expected a function from NumPy arrays of the shapes "
                f"{listing(self._shapes)} to one array, but it fails: {show(error, 300)}."
            ) from error
        return result
