"""The HOW of `--layout NAME=HOW`: NumPy's rearrangements in a chain, read without running any of the text."""

import re
from collections.abc import Callable

import numpy as np

from mpcore._dtypes import Array
from mpcore._errors import ConfigError, show

_STEPS: dict[str, Callable[[Array, tuple[int, ...]], Array]] = {
    "transpose": lambda array, axes: array.transpose(axes or None),
    "reshape": lambda array, shape: array.reshape(shape),
    "flip": lambda array, axes: np.flip(array, axes or None),
}
_STEP = re.compile(rf"({'|'.join(_STEPS)})(?:\(((?:-?[0-9]{{1,15}}(?:,|(?=\))))*)\))?")


def parse(how: str) -> Callable[[Array], Array]:
    steps = []
    for text in "".join(how.lower().split()).split("."):
        if not (found := _STEP.fullmatch(text)):
            raise ConfigError(
                "--layout: expected transpose, reshape or flip, with dots between steps, as in "
                f"'reshape(10,8,16).transpose(2,1,0).reshape(-1,10)'; found {show(how)}."
            )
        steps.append((_STEPS[found[1]], tuple(int(number) for number in (found[2] or "").split(",") if number)))

    def rearrange(array: Array) -> Array:
        for step, numbers in steps:
            array = step(array, numbers)
        return array

    return rearrange
