"""What a net's structure says about its parameters: their names, their kinds and their axes."""

import re
from collections.abc import Iterator
from typing import Any

from mxnet.gluon import Block, Parameter, SymbolBlock, nn

from mpcore._errors import ConfigError, show
from mpcore.checkpoint.moving.names import join

_NORM = re.compile(r"Norm(?![a-z])")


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


def is_buffer(parameter: Parameter) -> bool:
    """Batch statistics and constants. An imported graph marks the former by their names alone."""
    constant = type(parameter).grad_req is not Parameter.grad_req
    statistic = parameter.grad_req == "null" and re.search(r"(running|moving)_(mean|var)$", parameter.name)
    return bool(constant or statistic or not parameter._differentiable)


def is_norm(block: Block) -> bool:
    """By the class's name, because a user's norm derives from none of Gluon's."""
    named = any(_NORM.search(cls.__name__) for cls in type(block).__mro__)
    return named and not any(child.collect_params().keys() for child in block._children.values())


def norm_parameters(block: Block) -> list[Parameter]:
    if not isinstance(block, SymbolBlock):
        return own_parameters(block) if is_norm(block) else []
    # No cast can be put into an imported graph, and only BatchNorm takes fp16 data beside fp32 parameters.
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
