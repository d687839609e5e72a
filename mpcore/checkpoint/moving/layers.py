"""The layers that frameworks store in different tensors, as one table.

A row says how one framework stores one kind of layer. Each tensor is a run of equal blocks along its outputs, and
blocks of one name are the same in every row of that kind. Where a row has a name twice, the layer adds the two.
Matrices whose names start with `x` read the layer's input, and those with `h` are square. Biases may be absent.
"""

import math
import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from mpcore.checkpoint.moving import names
from mpcore.checkpoint.moving.layouts import Axes

Shape = tuple[int, ...]

WEIGHT, KERNEL, BIAS = ("out", "in"), ("in", "out"), ("out",)
# A "head" axis and the next one are a single axis elsewhere.
TO_HEADS, FROM_HEADS, HEADS_BIAS = ("in", "head", "out"), ("head", "in", "out"), ("head", "out")


class Part(NamedTuple):
    """One tensor of a layer."""

    blocks: tuple[str, ...]
    axes: Axes

    def as_weight(self, shape: Shape) -> Shape:
        """Its sizes as [out, in], or as [out]."""
        sizes = dict(zip(self.axes, shape, strict=True))
        if "head" in sizes:
            sizes[self.axes[self.axes.index("head") + 1]] *= sizes["head"]
        return tuple(sizes[axis] for axis in WEIGHT if axis in sizes)

    def block(self, shape: Shape) -> Shape:
        rows, *rest = self.as_weight(shape)
        return rows // len(self.blocks), *rest


class Row(NamedTuple):
    kind: str
    frameworks: tuple[str, ...]
    parts: dict[str, Part]

    @property
    def has_heads(self) -> bool:
        return any("head" in part.axes for part in self.parts.values())

    @property
    def blocks(self) -> set[str]:
        return {block for part in self.parts.values() for block in part.blocks}


def _row(kind: str, frameworks: str, *groups: tuple[Axes, dict[str, str]]) -> Row:
    parts = {leaf: Part(tuple(blocks.split()), axes) for axes, group in groups for leaf, blocks in group.items()}
    return Row(kind, tuple(frameworks.split()), parts)


def _fused(kind: str, x: str, h: str, x_bias: str, h_bias: str, projection: str = "") -> list[Row]:
    """PyTorch and Gluon differ only in their names for a recurrent layer's tensors."""
    spellings = {
        "torch": ("weight_ih", "weight_hh", "weight_hr", "bias_ih", "bias_hh"),
        "mxnet": ("i2h_weight", "h2h_weight", "h2r_weight", "i2h_bias", "h2h_bias"),
    }
    return [
        _row(
            kind,
            framework,
            (WEIGHT, {a: x, b: h} | ({c: projection} if projection else {})),
            (BIAS, {d: x_bias, e: h_bias}),
        )
        for framework, (a, b, c, d, e) in spellings.items()
    ]


def _gates(leaf: str, block: str, gates: str) -> dict[str, str]:
    return {leaf.format(gate): block + gate.rstrip("_") for gate in gates.split()}


_PROJECTIONS = {"query": "q", "key": "k", "value": "v"}
_OUT_PROJ = (WEIGHT, {"out_proj.weight": "o"}), (BIAS, {"in_proj_bias": "bq bk bv", "out_proj.bias": "bo"})
_LSTM_STATE = (KERNEL, _gates("h{}.kernel", "h", "i f g o")), (BIAS, _gates("h{}.bias", "b", "i f g o"))

# Of the rows that fit, the first counts. So a file is written with linen's, which come before those of nnx.
TABLE = (
    *_fused("projected LSTM", "xi xf xg xo", "ri rf rg ro", "bi bf bg bo", "bi bf bg bo", projection="p"),
    *_fused("LSTM", "xi xf xg xo", "hi hf hg ho", "bi bf bg bo", "bi bf bg bo"),
    _row("LSTM", "jax", (KERNEL, _gates("i{}.kernel", "x", "i f g o")), *_LSTM_STATE),
    _row("LSTM", "jax", (KERNEL, _gates("i{}.kernel", "x", "i f_ g o")), *_LSTM_STATE),
    _row("LSTM", "jax",
         (KERNEL, {"dense_i.kernel": "xi xf xg xo", "dense_h.kernel": "hi hf hg ho"}),
         (BIAS, {"dense_h.bias": "bi bf bg bo"})),
    # The reset gate scales `cn`, so that one cannot be added to `bn`.
    *_fused("GRU", "xr xz xn", "hr hz hn", "br bz bn", "br bz cn"),
    _row("GRU", "jax",
         (KERNEL, _gates("i{}.kernel", "x", "r z n") | _gates("h{}.kernel", "h", "r z n")),
         (BIAS, _gates("i{}.bias", "b", "r z n") | {"hn.bias": "cn"})),
    _row("GRU", "jax",
         (KERNEL, {"dense_i.kernel": "xr xz xn", "dense_h.kernel": "hr hz hn"}),
         (BIAS, {"dense_i.bias": "br bz bn"})),
    *_fused("RNN", "x", "h", "b", "b"),
    _row("RNN", "jax", (KERNEL, {"i.kernel": "x", "h.kernel": "h"}), (BIAS, {"i.bias": "b"})),
    _row("RNN", "jax", (KERNEL, {"dense_i.kernel": "x", "dense_h.kernel": "h"}), (BIAS, {"dense_i.bias": "b"})),
    _row("attention", "torch", (WEIGHT, {"in_proj_weight": "q k v"}), *_OUT_PROJ),
    _row("attention", "torch", (WEIGHT, _gates("{}_proj_weight", "", "q k v")), *_OUT_PROJ),
    _row("attention", "torch mxnet",  # Four dense layers under Flax's names.
         (WEIGHT, {f"{name}.weight": x for name, x in _PROJECTIONS.items()} | {"out.weight": "o"}),
         (BIAS, {f"{name}.bias": f"b{x}" for name, x in _PROJECTIONS.items()} | {"out.bias": "bo"})),
    _row("attention", "jax",
         (TO_HEADS, {f"{name}.kernel": x for name, x in _PROJECTIONS.items()}),
         (HEADS_BIAS, {f"{name}.bias": f"b{x}" for name, x in _PROJECTIONS.items()}),
         (FROM_HEADS, {"out.kernel": "o"}), (BIAS, {"out.bias": "bo"})),
)  # fmt: skip

_LEAVES = {leaf for row in TABLE for leaf in row.parts}
_LEAF = re.compile(r"(?:(?P<way>[lr])(?P<layer>\d+)_)?(?P<leaf>.*?)(?:_l(?P<level>\d+)(?P<reverse>_reverse)?)?", re.S)
_MODULE = re.compile(
    r"(?P<module>.*?)(?:\._unfused\.(?P<layer>\d+))?(?:\.(?P<way>[lr]_cell|forward_rnn|backward_rnn))?(?:\.cell)?", re.S
)


class Place(NamedTuple):
    """Where a layer is. One module of PyTorch or Gluon holds every level and direction of a recurrent one."""

    module: str
    level: int
    is_backward: bool

    @property
    def address(self) -> tuple[str, bool]:
        """What is the same in every framework. In Flax, level `k` is item `k` of a list, or level 0 stands alone."""
        path = names.join(names.numbered(self.module), str(self.level))
        return re.sub(r"(\.0)+$", "", f".{names.bare(path)}"), self.is_backward


class Layer(NamedTuple):
    place: Place
    row: Row
    names: dict[str, str]  # Of the row's parts that it has.
    is_cell: bool = False  # Its names are those of a single step, and not of a whole recurrent layer.


def find(shapes: Mapping[str, Shape | None], framework: str) -> list[list[Layer]]:
    """Each known layer among these tensors, under every row that fits it. Without shapes, several may."""
    places: dict[Place, dict[str, str]] = {}
    whole: set[Place] = set()
    for name in shapes:
        module, last = names.split(name)
        outer, inner = names.split(module)
        ending = _LEAF.fullmatch(last)
        assert ending
        for path, leaf in ((module, ending["leaf"]), (outer, f"{inner}.{last}")):
            if leaf in _LEAVES and (found := _MODULE.fullmatch(f".{path}" if path else "")):
                level = int(ending["layer"] or ending["level"] or found["layer"] or 0)
                way = ending["way"] or ending["reverse"] or found["way"]
                place = Place(found["module"][1:], level, way in ("r", "_reverse", "r_cell", "backward_rnn"))
                places.setdefault(place, {})[leaf] = name
                whole.update([place] if name != names.join(place.module, leaf) else [])
    layers = (
        [
            Layer(place, row, {leaf: leaves[leaf] for leaf in row.parts if leaf in leaves}, place not in whole)
            for row in TABLE
            if framework in row.frameworks
            and all(_fits(x, shapes[leaves[k]]) if k in leaves else "in" not in x.axes for k, x in row.parts.items())
        ]
        for place, leaves in places.items()
    )
    return list(filter(None, layers))


def spelled(layer: Layer, framework: str, leaf: str, siblings: Collection[Place]) -> str:
    """The name of a part in `framework`. `siblings` are all the levels and directions of the layer's module."""
    module, level, is_backward = layer.place
    has_both = any(place.is_backward for place in siblings)
    if layer.is_cell or layer.row.kind == "attention":
        return names.join(module, leaf)
    if framework == "torch":
        return names.join(module, f"{leaf}_l{level}{'_reverse' * is_backward}")
    if framework == "mxnet":
        return names.join(module, f"_unfused.{level}.{('r_cell.' if is_backward else 'l_cell.') * has_both}{leaf}")
    module = f"{module or 'layers'}_{level}" if any(place.level for place in siblings) else module
    return names.join(module, f"{('backward_rnn.' if is_backward else 'forward_rnn.') * has_both}cell.{leaf}")


def _fits(part: Part, shape: Shape | None) -> bool:
    if shape is None or len(shape) != len(part.axes):
        return shape is None
    rows, *rest = part.as_weight(shape)
    count = len(part.blocks)
    return rows == count * math.prod(rest) if part.blocks[0].startswith("h") else rows % count == 0
