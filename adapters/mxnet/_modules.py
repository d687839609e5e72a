"""What a net's structure says about its parameters: their names, their kinds and their axes."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from mxnet.gluon import Block, Parameter, SymbolBlock, nn, rnn

from mpcore._errors import ConfigError, show
from mpcore.checkpoint.moving.names import join
from mpcore.mxnet._tensors import precision

LENT = "_is_lent"  # A parameter has this attribute inside `as_fp32`.
_NORM = re.compile(r"Norm(?![a-z])")
_LAYERS = (nn.Dense, nn.conv_layers._Conv, rnn.HybridRecurrentCell, rnn.rnn_layer._RNNLayer)


def checked_net(net: object) -> Block:
    if not isinstance(net, Block):
        raise ConfigError(f"net: expected a gluon.Block, found {show(type(net))}.")
    return net


def walk(block: Block, path: str = "") -> Iterator[tuple[str, Block]]:
    yield path, block
    for name, child in block._children.items():
        yield from walk(child, join(path, name))


def own_parameters(block: Block) -> list[Parameter]:
    return list(dict.fromkeys([*block._reg_params.values(), *block.params.values()]))


def parameter_names(net: Block) -> dict[Parameter, list[str]]:
    """The structural names, as `save_parameters` writes them. A tied parameter has several."""
    names: dict[Parameter, list[str]] = {}
    for name, parameter in net._collect_params_with_prefix().items():
        names.setdefault(parameter, []).append(name)
    for path, block in walk(net):  # Those that are in a block's `params`, but are no attribute of it.
        for parameter in block.params.values():
            names.setdefault(parameter, [join(path, parameter.name.removeprefix(block.params.prefix))])
    return names


def shape_of(parameter: Parameter) -> Any:
    """That of its values, which an imported parameter does not record; without values, what is known of it."""
    return parameter._data[0].shape if parameter._data else parameter.shape


def is_constant(parameter: Parameter) -> bool:
    return type(parameter).grad_req is not Parameter.grad_req


def is_buffer(parameter: Parameter) -> bool:
    """Batch statistics and constants. An imported graph marks the former by their names alone."""
    statistic = parameter.grad_req == "null" and re.search(r"(running|moving)_(mean|var)$", parameter.name)
    return bool(is_constant(parameter) or statistic or not parameter._differentiable)


def is_lent(parameter: Parameter) -> bool:
    return bool(vars(parameter).get(LENT))


def refuse_lent(parameters: Iterable[Parameter], what: str) -> None:
    if any(map(is_lent, parameters)):
        raise ConfigError(f"{what} cannot happen inside as_fp32. Move it out of that block.")


def is_stock(block: Block, method: str) -> bool:
    return bool(getattr(type(block), method).__module__.startswith("mxnet."))


def multiplies(block: Block) -> bool:
    """Whether it is one of Gluon's own dense, convolution or recurrent layers, and not in float64."""
    known = isinstance(block, _LAYERS) and is_stock(block, "hybrid_forward")
    return known and all(precision(parameter.dtype) for parameter in block._reg_params.values())


def layer_parameters(block: Block) -> list[Parameter]:
    """An embedding's table; and in an imported graph, those that are named as a layer's are."""
    if isinstance(block, SymbolBlock):
        return [p for p in own_parameters(block) if p.name.endswith(("weight", "bias"))]
    return own_parameters(block) if isinstance(block, nn.Embedding) else []


@contextmanager
def standing_in(method: str, stand_ins: Mapping[Parameter, Callable[..., Any]]) -> Iterator[None]:
    """For a while, these take the place of each parameter's `method`."""
    before = {parameter: vars(parameter)[method] for parameter in stand_ins if method in vars(parameter)}
    try:
        for parameter, stand_in in stand_ins.items():
            vars(parameter)[method] = stand_in
        yield
    finally:
        for parameter in stand_ins:
            vars(parameter).pop(method, None)
        for parameter, earlier in before.items():
            vars(parameter)[method] = earlier


def is_norm(block: Block) -> bool:
    """By the class's name, because a user's norm derives from none of Gluon's."""
    named = any(_NORM.search(cls.__name__) for cls in type(block).__mro__)
    return named and not any(child.collect_params().keys() for child in block._children.values())


def norm_parameters(block: Block) -> list[Parameter]:
    if not isinstance(block, SymbolBlock):
        return own_parameters(block) if is_norm(block) else []
    # In an imported graph, only its statistics tell a norm.
    layers = {p.name.rsplit("_", 2)[0] for p in own_parameters(block) if is_buffer(p)}
    return [p for p in own_parameters(block) if p.name.rpartition("_")[0] in layers]


def axes(net: Block) -> dict[Parameter, tuple[str, ...] | None]:
    """A tied parameter takes those of its first name."""
    return {
        parameter: _axes(block, name, len(shape_of(parameter) or ()))
        for _, block in reversed(list(walk(net)))
        for name, parameter in block._reg_params.items()
    }


def _axes(block: Block, name: str, rank: int) -> tuple[str, ...] | None:
    """What the axes of a layer's tensor mean, for moving it to another framework."""
    if name == "weight" and isinstance(block, nn.Embedding):
        return ("index", "feature")
    if name == "weight" and isinstance(block, nn.Dense):
        return ("out", "in")
    if name == "weight" and isinstance(block, nn.conv_layers._Conv):
        first, second = ("in", "out") if block._op_name.lower() == "deconvolution" else ("out", "in")
        return tuple({"N": first, "C": second}.get(letter, letter.lower()) for letter in block._kwargs["layout"])
    if name.endswith(("i2h_weight", "h2h_weight")) and rank == 2:  # A recurrent layer's.
        return ("out", "in")
    known = isinstance(block, nn.Dense | nn.conv_layers._Conv) or is_norm(block)
    return ("out",) if known and rank == 1 else None
