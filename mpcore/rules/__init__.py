"""Update rules: the built-in ones, and the means to write one's own."""

from mpcore.rules._builtin import adagrad, adam, adamw, lamb, lars, lion, rmsprop, sgd
from mpcore.rules._rule import rule
from mpcore.rules._symbols import abs, clip, maximum, minimum, norm, sign, sqrt, where

__all__ = [
    "abs",
    "adagrad",
    "adam",
    "adamw",
    "clip",
    "lamb",
    "lars",
    "lion",
    "maximum",
    "minimum",
    "norm",
    "rmsprop",
    "rule",
    "sgd",
    "sign",
    "sqrt",
    "where",
]
