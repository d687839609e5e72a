import math
import pickle

import numpy as np
import pytest

from mpcore import ConfigError, rules
from mpcore.kernels import numba_writer, reference, triton_writer
from mpcore.kernels.plan import Variant, passes
from tests.contract import random_arrays
from tests.references import CASES, SIZES, assert_same_path, gradients_of


def by_reference(rule, start, steps):
    variant, found = Variant(rule.trace(), "fp32", "fp32"), {}
    for name, w in start.items():
        slots = [np.full_like(w, rule.initial(slot)) for slot in variant.trace.slots]
        for step, gradients in enumerate(steps, 1):
            numbers = [step, *variant.trace.numbers({**rule.options, **rule.carried_after(step - 1)})]
            w, _, *slots = reference.update(variant, [w, gradients[name], *slots], numbers, 1.0)
        found[name] = w
    return found


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.id)
def test_the_numpy_reference_equals_the_frameworks_own_optimizer(case, size):
    shapes = {"a": (5, 7), "b": (3,)}
    start, steps = random_arrays(shapes, 0, 0.1) | {"b": np.zeros(3, np.float32)}, gradients_of(shapes, size, 20)
    assert_same_path(by_reference(case.rule, start, steps), case.reference(start, steps), start)


def test_only_the_slots_in_use_take_memory():
    assert rules.sgd().trace().slots == ()
    assert rules.adam().trace().slots == ("m", "v")
    assert rules.rmsprop(momentum=0.9).trace().slots == ("v", "velocity")


def test_a_new_number_traces_nothing():
    assert rules.adamw(lr=1).trace() is rules.adamw(lr=np.float32(0.5), eps=0).trace()
    assert rules.adamw().trace() is not rules.adamw(amsgrad=True).trace()


def test_each_level_of_norms_costs_one_pass():
    assert [len(passes(rule().trace().graph)) for rule in (rules.adamw, rules.lamb, rules.lars)] == [1, 2, 2]


def test_no_text_of_the_users_reaches_a_kernel():
    def evil(w, g, sesame, *, mode="import os", sesame_rate=0.123456):
        return w - 0.654321 * sesame_rate * g, sesame + g

    evil.__name__ = 'sesame"""\nraise SystemExit'
    variant = Variant(rules.rule(slots=["sesame"])(evil)().trace(), "fp16", "fp16")
    source = triton_writer.source(variant) + numba_writer.source(passes(variant.trace.graph)[0], variant)
    assert not any(text in source for text in ("sesame", "import os", "123456", "654321"))


def test_a_rule_pickles_by_name():
    assert pickle.loads(pickle.dumps(rules.lion(lr=0.5))) == rules.lion(lr=0.5)


def endless(w, g):
    for _ in range(50_000):
        w = w * g
    return w


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda w, g: w if g > 0 else -w, r"rules\.where"),
        (lambda w, g, *, lr=0.1: w - g if lr else w, r"rules\.where"),
        (lambda w, g: max(w, g), r"rules\.maximum"),
        (lambda w, g, *, step: w - g / math.sqrt(step), r"rules\.sqrt"),
        (lambda w, g: w - np.tanh(g), "cannot be traced"),
        (lambda w, g: w - g.sign(), "cannot be traced"),
        (lambda w, g: w - np.ones(3), "found array"),
        (lambda w, g: (w, g), "return 1 values.* found 2"),
        (lambda w, g: None, "found None"),
        (lambda w, g, m: w, "positional arguments"),
        (lambda w, g, *, lr: w, "pass a value for 'lr'"),
        (lambda w, g: w / rules.norm(w, ord=3), "ord=1 or ord=2, found 3"),
        (endless, "at most 2000 operations"),
    ],
)
def test_a_faulty_rule_is_explained(function, message):
    with pytest.raises(ConfigError, match=message):
        rules.rule()(function)()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"betas": (0.9, 0.99)}, "'beta1'.* found 'betas'"),
        *[({"lr": value}, "lr: expected") for value in (-1, math.nan, math.inf, "0.1", None, True, [1])],
        ({"beta2": 1}, "beta2: expected"),
        ({"amsgrad": 1}, "amsgrad: expected True or False"),
    ],
)
def test_an_impossible_option_is_named(options, message):
    with pytest.raises(ConfigError, match=message):
        rules.adam(**options)


@pytest.mark.parametrize("slots", [["m", "m"], ["a b"], ["step"], {"m": "x"}, {"m": math.nan}, 3])
def test_impossible_slots_are_refused(slots):
    with pytest.raises(ConfigError, match="slots"):
        rules.rule(slots=slots)
