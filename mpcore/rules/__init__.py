"""Update rules: the built-in ones, and the means to write one's own."""

from mpcore.rules._builtin import (
    adadelta,
    adagrad,
    adam,
    adamax,
    adamw,
    ademamix,
    lamb,
    lars,
    lion,
    nadam,
    radam,
    rmsprop,
    sgd,
)
from mpcore.rules._rule import rule
from mpcore.rules._symbols import abs, clip, maximum, minimum, norm, sign, sqrt, where

__all__ = [
    "abs",
    "adadelta",
    "adagrad",
    "adam",
    "adamax",
    "adamw",
    "ademamix",
    "clip",
    "lamb",
    "lars",
    "lion",
    "maximum",
    "minimum",
    "nadam",
    "norm",
    "radam",
    "rmsprop",
    "rule",
    "sgd",
    "sign",
    "sqrt",
    "where",
]
