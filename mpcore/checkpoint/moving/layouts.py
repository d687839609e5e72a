"""Rearranging a saved tensor for the live layer: by the meaning of its axes, or as the user says."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from mpcore._dtypes import Array
from mpcore._errors import CheckpointError, listing, show
from mpcore.checkpoint.moving import names
from mpcore.checkpoint.schema import Entry
from mpcore.checkpoint.tensor import CARRIERS, Stored

Axes: TypeAlias = tuple[str, ...]
Rearrangement: TypeAlias = Callable[..., Any]

_SPACE = ("d", "h", "w")
_CONV1D = {"c_attn", "q_attn", "c_fc", "c_proj"}  # What transformers calls such layers.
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
            raise _unknown(saved, live, "it may be a transposed convolution's, attention's, or a scan's stack")
        return same, False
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


def transposed_kernel_axes(rank: int, transpose_kernel: bool) -> Axes:
    """Those of Flax's transposed convolution. The sign of a spatial axis says whether it is flipped."""
    sign, channels = ("+", ("out", "in")) if transpose_kernel else ("-", ("in", "out"))
    return (*(sign + axis for axis in _SPACE[5 - rank :]), *channels)


def is_transposed_kernel(axes: Axes | None) -> bool:
    return bool(axes and axes[0][0] in "+-")


def inputs_first(rank: int) -> Axes:
    """Those of a transposed convolution in PyTorch and Gluon."""
    return ("in", "out", *_SPACE[5 - rank :])


def transposed_convolution(
    saved: Side, live: Side, shape: tuple[int, ...], fits: Callable[[tuple[int, ...]], bool]
) -> "Move | None":
    """Its move to or from Flax, if it is one. The layer or else the shapes must show which of two layouts that has."""
    rank = len(shape)
    flax, other = (saved, live) if saved.framework == "jax" else (live, saved)
    axes = other.known_axes(rank)
    if flax.framework != "jax" or not axes or rank < 3 or axes[0] != "in":
        return None
    moves, kernels = [], [transposed_kernel_axes(rank, option) for option in (False, True)]
    for kernel in [flax.axes] if flax.axes in kernels else kernels:
        plain = tuple(axis.lstrip("+-") for axis in kernel)
        theirs, ours = (plain, axes) if flax is saved else (axes, plain)
        if flax.is_kernel and set(theirs) == set(ours):
            places = [theirs.index(axis) for axis in ours]
            flips = [place for place, axis in enumerate(ours) if f"-{axis}" in kernel]
            moves.append(Move(tuple(shape[place] for place in places), places, flips))
    if not moves or len(fitting := [move for move in moves if fits(move.shape)]) > 1:
        raise _unknown(saved, live, "it is a transposed convolution, and no shape shows whether Flax flips it")
    return (fitting or moves)[0]


def conv1d_weights(saved: Mapping[str, Entry]) -> set[str]:
    """The matrices without recorded axes that are [in, out], as those of Hugging Face's Conv1D are.

    The length of a bias shows it. A square one is known by its name in GPT-2, if another of such a name shows it.
    """
    shown, named = set(), set()
    for name, entry in saved.items():
        (module, leaf), shape = names.split(name), entry.tensor.shape
        bias = saved.get(names.join(module, "bias"))
        if leaf == "weight" and not entry.axes and len(shape) == 2 and bias and bias.tensor.shape == shape[1:]:
            shown.update([name] if shape[0] != shape[1] else [])
            named.update([name] if names.split(module)[1] in _CONV1D else [])
    return shown | named if shown & named else shown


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

    def __init__(self, shape: tuple[int, ...], axes: Sequence[int] | None = None, flips: Sequence[int] = ()) -> None:
        self.shape, self._axes, self._flips = shape, axes, tuple(flips)
        is_transposed = list(axes or ()) != sorted(axes or ())
        self.change = ", ".join(["transposed"] * is_transposed + ["flipped"] * bool(flips))  # For a report.

    def weight(self, tensors: Sequence[Stored]) -> Stored:
        (tensor,) = tensors
        if tensor.shape == self.shape and not self.change:
            return tensor

        def view() -> Array:
            return tensor.fetch() if self._axes is None else np.flip(tensor.fetch().transpose(self._axes), self._flips)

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
        self.change = "by its layout"
        # A function that commutes with squaring does no arithmetic, and one that gives no zero adds no element.
        squared = self._call([probe * probe for probe in probes])
        self.is_exact = bool(moved.all() and np.array_equal(moved * moved, squared))
        self.moves_state = self.is_exact or not (self._on(0).any() or (self._on(1) < 0).any())

    def weight(self, tensors: Sequence[Stored]) -> Stored:
        return computed(tensors, self.shape, self._call)

    def slot(self, tensors: Sequence[Stored]) -> Stored:
        """Tensors that are summed, as an RNN's two biases are, had one gradient. So their state is averaged."""

        def averaged(arrays: Sequence[Array]) -> Array:
            shares = self._on(1)
            return np.asarray(self._call(arrays) / np.where(shares == 0, 1, shares))

        return computed(tensors, self.shape, self._call if self.is_exact else averaged)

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


def computed(
    tensors: Sequence[Stored], shape: tuple[int, ...], make: Callable[[Sequence[Array]], Array], *, widens: bool = False
) -> Stored:
    """What `make` gives for their values. One that `widens` does arithmetic, which 16 bits would round."""
    dtypes = {tensor.dtype for tensor in tensors}
    dtype = "F32" if len(dtypes) > 1 or "BF16" in dtypes or (widens and "F16" in dtypes) else tensors[0].dtype

    def fetch() -> Array:
        arrays = [np.asarray(x.numpy(), CARRIERS[dtype] if widens else None) for x in tensors]
        return np.array(make(arrays), CARRIERS[dtype], order="C")

    return Stored(dtype, shape, fetch)


def stack(layers: Sequence[Stored]) -> Stored:
    shape, dtypes = (len(layers), *layers[0].shape), {layer.dtype for layer in layers}
    dtype = layers[0].dtype if len(dtypes) == 1 else "F32"

    def fetch() -> Array:
        whole = np.empty(shape, CARRIERS[dtype])
        for place, layer in enumerate(layers):
            whole[place] = layer.fetch() if layer.dtype == dtype else layer.numpy()
        return whole

    return Stored(dtype, shape, fetch)


class Unstacked:
    """The layers of a saved stack. It is read once, and held until each of them has been fetched."""

    def __init__(self, whole: Stored) -> None:
        self._whole, self._values, self._fetched = whole, list[Array](), set[int]()

    def layer(self, place: int) -> Stored:
        def fetch() -> Array:
            (values,) = self._values = self._values or [self._whole.fetch()]
            self._fetched.add(place)
            if len(self._fetched) == len(values):
                self._values, self._fetched = [], set()
            return np.array(values[place])

        return Stored(self._whole.dtype, self._whole.shape[1:], fetch)
