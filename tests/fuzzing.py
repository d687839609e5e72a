"""Seeded damage to files and to the values in them. Only mpcore's own errors may come of it."""

import copy
import os
import random
from contextlib import suppress
from unittest import mock

import mpcore
from mpcore.checkpoint import sources
from mpcore.checkpoint.conversion import TARGETS, convert
from mpcore.checkpoint.foreign.request import Hints

ROUNDS = int(os.environ.get("MPCORE_FUZZ", "1"))  # A larger number searches for longer.
JUNK = [None, -1, 0, 2**40, 0.5, float("nan"), True, "", "\x1b[2J", [], [[]], {}, {"a": {}}, [0, 0], (1,)]


def mutations(data, count):
    """Bytes changed, spans dropped or repeated, and the end cut."""
    draw = random.Random(len(data))
    for _ in range(count * ROUNDS):
        damaged = bytearray(data)
        for _ in range(draw.choice([1, 1, 1, 4])):
            at, length = draw.randrange(len(damaged) + 1), draw.choice([1, 1, 1, 4, 8, 60])
            span = damaged[at : at + length]
            choices = [draw.randbytes(length), b"\xff" * length, b"\0" * length, b"", span * 2]
            damaged[at : at + length] = draw.choice(choices)
        yield bytes(damaged[: draw.randrange(len(damaged))] if draw.random() < 0.05 else damaged)


def variants(tree, count, junk=JUNK):
    """Copies of nested values with one of them removed, or replaced by junk or by another."""

    def places(node):
        for key, child in list(node.items() if isinstance(node, dict) else enumerate(node)):
            yield node, key
            yield from places(child) if isinstance(child, dict | list) else ()

    draw = random.Random(0)
    for _ in range(count * ROUNDS):
        (node, key), (other, its) = draw.choices(list(places(changed := copy.deepcopy(tree))), k=2)
        if (kind := draw.random()) < 0.2:
            del node[key]
        else:
            node[key] = copy.deepcopy(other[its] if kind < 0.5 else draw.choice(junk))
        yield changed


def use(source, output, turn):
    """Look at `source`, and convert it to the `turn`th kind of output. Returns whether that worked."""
    with suppress(mpcore.Error), sources.about(source, "read"):
        sources.verified(source[0] if isinstance(source, list) else source)
        with sources.opened(source, tolerant=True):
            pass
    to = [None, *TARGETS][turn % (1 + len(TARGETS))]
    with suppress(mpcore.Error), mock.patch("os.fsync"):  # Waiting for the disk would take most of the time.
        convert(source, output, to=to, overwrite=True, hints=Hints(usual_order=True, optimizer="adam(lr=1)"))
        if to is None:
            mpcore.Checkpoint.read(output)
        return True
    return False
