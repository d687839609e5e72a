"""What every kernel writer is held to: the reference's very bits, and no write outside a tensor."""

import numpy as np

from mpcore import rules
from mpcore._dtypes import widen
from mpcore.kernels import reference
from mpcore.kernels.averaging import RATE, averaged
from mpcore.kernels.plan import Variant, passes
from mpcore.kernels.small_slots import encoded


class Changed:
    """A rule whose trace has small slots, or an average."""

    def __init__(self, rule, slots="fp32", *, average=False):
        self.name, self.options = f"{rule.name}-{slots}", {**rule.options, RATE: 0.1}
        self.trace = lambda: averaged(encoded(rule, slots)) if average else encoded(rule, slots)


RULES = [
    (rules.sgd(momentum=0.9, nesterov=True), "bf16"),
    (rules.adam(amsgrad=True, weight_decay=0.1), "fp32"),
    (rules.adamw(), "fp16"),
    (rules.adamw(), "bf16"),
    (rules.lamb(weight_decay=0.1), "fp16"),
    (rules.lars(), "fp16"),
    (rules.lion(), "fp16"),
    (rules.rmsprop(centered=True, momentum=0.5), "fp16"),
    (rules.adagrad(), "fp16"),
    (Changed(rules.adamw(), "8bit", average=True), "fp16"),
    (Changed(rules.rmsprop(momentum=0.5), "bf16"), "fp32"),
]
SMALLER = [
    (rules.adamw(), "bf16", "split"),
    (Changed(rules.lamb(), "8bit", average=True), "bf16", "split"),
    (rules.adamw(), "bf16", "stochastic"),
    (Changed(rules.sgd(momentum=0.9), average=True), "fp16", "stochastic"),
]
ROUNDINGS = [("bf16", "split"), ("bf16", "stochastic"), ("fp16", "stochastic")]
GUARD = 16
KEY, STEPS = 2**31 - 5, 70_000  # Of every tensor, for stochastic rounding.


@rules.rule(slots=["seen"])
def keep(w, g, seen):
    """Rounds the slot into the weight, and widens the gradient into the slot."""
    return seen, g


def conversion_rows(dtype):
    """Every 16-bit pattern as a gradient; as the slot, every value, every tie between two, and their neighbours."""
    patterns = np.arange(2**16, dtype=np.uint16)
    with np.errstate(all="ignore"):
        values = widen(patterns, dtype)
        ties = values / 2 + np.roll(values, -1) / 2
        ties[:2] = 65520, 1e30  # Where fp16 overflows.
        slots = [values, ties, np.nextafter(ties, np.float32(0)), np.nextafter(ties, values * 4)]
    return [[np.zeros(2**16, np.float32), patterns, slot, np.zeros_like(patterns)] for slot in slots]


def rounding_case(dtype, master):
    """A variant and its rows, which take the values of `conversion_rows` through a smaller master."""
    rows = [[row[1].view(np.int16).copy(), *row[1:]] for row in conversion_rows(dtype)]
    return Variant(keep().trace(), dtype, dtype, master), rows


@rules.rule(slots=["m", "v"])
def fill(w, g, m, v):
    """Puts the gradient into a signed slot and an unsigned one."""
    return w + m / rules.sqrt(v), g, abs(g)


def encoding_case(slots):
    """A rule, its variant and a row, whose blocks have values of every sign and size, and every range of sizes."""
    rule, random = Changed(fill(), slots), np.random.default_rng(0)
    variant, size = Variant(rule.trace(), "fp32", "fp32"), 32 * 200 + 5
    (row,) = reference.sample(variant, [size])
    centres, widths = np.repeat(random.uniform([-150, 0], [128, 50], (201, 2)), 32, axis=0)[:size].T
    with np.errstate(over="ignore"):
        row[1] = (random.choice([-1, 0, 1], size) * 2 ** (centres - widths * random.random(size))).astype(np.float32)
    row[1][[40, 80, 120, 160]] = np.inf, -np.inf, np.nan, np.finfo(np.float32).max
    return rule, variant, [row]


def guarded(array):
    """A copy, as a view between guard elements."""
    padded = np.full(len(array) + 2 * GUARD, 77, array.dtype)
    padded[GUARD:-GUARD] = array
    return padded[GUARD:-GUARD]


def assert_guards_stand(padded_arrays):
    for padded in padded_arrays:
        assert (padded[:GUARD] == 77).all()
        assert (padded[-GUARD:] == 77).all()


def assert_equal_rows(variant, rule, before, after):
    """`after` must be `before` after step 3 with gradients times 0.25. Only a norm's rounding may differ."""
    exact = len(passes(variant.trace.graph)) == 1
    for old, new in zip(before, after, strict=True):
        expected = reference.update(variant, old, [3, *variant.trace.numbers(rule.options)], 0.25, KEY, STEPS, KEY)
        reference.compare_rows(variant, new, expected)
        for dtype, want, found in zip(variant.dtypes, expected, new, strict=True):
            if dtype in ("fp32", "fp16", "bf16"):
                want, found = widen(want, dtype), widen(found, dtype)
                np.testing.assert_allclose(found, want, rtol=0 if exact else 1e-6 if dtype == "fp32" else 1e-2)
            elif exact:  # After a norm, remainders and codes are compared by their values, above.
                np.testing.assert_array_equal(found, want)
