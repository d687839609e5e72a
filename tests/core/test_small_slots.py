"""The encodings of small slots, and which of them a rule's slots get."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mpcore
from mpcore import _packing, rules
from mpcore._dtypes import widen
from mpcore.kernels import reference
from mpcore.kernels.host import HostBatch
from mpcore.kernels.plan import Variant
from mpcore.kernels.small_slots import encoded
from mpcore.kernels.threads import Threads
from mpcore.rules import maximum, norm, sign, sqrt, where

SIZE = 1024


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.floats(width=32, min_value=-(2.0**100), max_value=2.0**100), max_size=70), st.integers(0, 2**31 - 1))
@pytest.mark.parametrize("window", ["signed", "unsigned"])
def test_a_value_stays_within_one_step_or_leaves_the_window_on_the_safe_side(window, values, phase):
    x = np.array(values, np.float32) if window == "signed" else np.abs(np.array(values, np.float32))
    codes, tops = _packing.pack(x, window, lambda elements: elements * 0x6A09E667 + phase)
    y = widen(_packing.unpack(codes, tops, window), "bf16")
    largest = np.array([np.abs(x[k // 32 * 32 :][:32]).max() for k in range(len(x))])
    is_normal = np.abs(x) >= 2.0**-126
    is_inside = is_normal & (np.abs(x) >= largest.astype(float) * 2.0 ** (-14 if window == "signed" else -30))
    assert (np.abs(y - x) <= np.abs(x) / 8)[is_inside].all()
    assert (np.abs(y) <= np.abs(x) * 1.125).all() if window == "signed" else (y >= x * 0.875)[is_normal].all()
    again = _packing.pack(y, window, lambda elements: elements * 0x61C88647)
    assert (again[0].tobytes(), again[1].tobytes()) == (codes.tobytes(), tops.tobytes())


def adam(slots, steps, edit):
    """The root of the last second moment, and the largest step in learning rates."""
    rule, random, largest = rules.adam(lr=1.0), np.random.default_rng(0), 0.0
    variant = Variant(encoded(rule, slots), "fp32", "fp32")
    row, batch = list(map(np.zeros_like, reference.sample(variant, [SIZE])[0])), HostBatch(variant, [SIZE])
    batch.addresses[:, 0] = [array.ctypes.data for array in row]
    for step in range(1, steps + 1):
        row[0][:], row[1][:] = 0, random.standard_normal(SIZE, np.float32) * 1e-3
        edit(row[1], step)
        batch.update(np.array([step, *variant.trace.numbers(rule.options)], float), 1.0, Threads(lambda: 1))
        largest = max(largest, np.abs(row[0]).max())
    return np.sqrt(reference.slot_values(variant, row)[1]), largest


@pytest.mark.parametrize("slots", ["bf16", "8bit"])
def test_the_second_moment_falls_when_gradients_shrink(slots):
    def shrink(gradient, step):
        gradient[1::2] *= 0.01 if step > 1000 else 1

    ratios = adam(slots, 5500, shrink)[0][1::2] / adam("fp32", 5500, shrink)[0][1::2]
    assert (np.abs(np.percentile(ratios, [2, 50, 98]) - 1) < 1 / 3).all()


@pytest.mark.parametrize("slots", ["bf16", "8bit"])
def test_no_weight_leaps_beside_an_outlier(slots):
    def outlier(gradient, step):
        gradient[::256] = 100 if step == 200 else gradient[::256]

    assert adam(slots, 400, outlier)[1] <= 1.1 * adam("fp32", 400, outlier)[1]


def two_slots(function):
    return rules.rule(slots=("a", "b"))(function)()


@two_slots
def yogi(w, g, m, v, *, lr=1e-3, beta=0.9):
    m, v = m + (1 - beta) * (g - m), v - (1 - beta) * sign(v - g * g) * g * g
    return w - lr * m / (sqrt(v / (1 - beta)) + 1e-3), m, v


@two_slots
def adabelief(w, g, m, s, *, lr=1e-3, beta=0.9, weight_decay=0.1):
    g = g + weight_decay * w
    m = beta * m + (1 - beta) * g
    s = beta * s + (1 - beta) * (g - m) ** 2 + 1e-16
    return w - lr * m * s**-0.5, m, s


@two_slots
def infinity_norm_first(w, g, u, m, *, beta=0.9):
    u, m = maximum(beta * u, abs(g)), beta * m + g
    return w - where(m * g > 0, m, 0) / maximum(u, 1e-8) / maximum(1, norm(g / u)), u, m


@two_slots
def lookahead(w, g, m, slow, *, step):
    slow = where(step == 1, w, slow + 0.5 * (w - slow))
    return slow - m, m + g, slow


@two_slots
def variance(w, g, m, v, *, beta=0.9):
    m, v = beta * m + (1 - beta) * g, beta * v + (1 - beta) * g * g
    return w - g / sqrt(v - m * m + 1e-8), m, v


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (rules.sgd(), ""),
        (rules.sgd(momentum=0.9, decay_after_step=True, maximize=True), "signed"),
        (rules.adam(amsgrad=True, maximize=True), "signed unsigned unsigned"),
        (rules.lamb(), "signed unsigned"),
        (rules.lars(), "signed"),
        (rules.lion(), "signed"),
        (rules.rmsprop(momentum=0.9, eps_in_sqrt=True), "unsigned signed"),
        (rules.adagrad(), "unsigned"),
        (rules.radam(), "signed unsigned"),
        (rules.nadam(), "signed unsigned"),
        (rules.adamax(), "signed unsigned"),
        (rules.adadelta(), "unsigned unsigned"),
        (rules.ademamix(), "signed unsigned signed"),
        (yogi, "signed unsigned"),
        (adabelief, "signed unsigned"),
        (infinity_norm_first, "unsigned signed"),
    ],
    ids=lambda x: getattr(x, "name", ""),
)
def test_a_slot_is_unsigned_if_the_rule_divides_by_it(rule, expected):
    assert encoded(rule, "8bit").encodings == tuple(expected.split())


@pytest.mark.parametrize(
    ("rule", "why"),
    [
        (lookahead, "keeps weights in 'b'"),
        (variance, "a difference of"),
        (rules.rmsprop(centered=True), "a difference"),
    ],
)
def test_slots_that_need_all_their_digits_are_refused(rule, why):
    with pytest.raises(mpcore.ConfigError, match=why):
        encoded(rule, "bf16")


@pytest.mark.parametrize(("typed", "slots"), [("8bit", "8bit"), ("8-Bit", "8bit"), ("8", "8bit"), ("BFloat16", "bf16")])
def test_a_config_file_names_them(typed, slots, tmp_path):
    (path := tmp_path / "policy.yaml").write_text(f"dtype: bf16\nslots: {typed}\n")
    mpcore.Policy.load(path).save(again := tmp_path / "policy.toml")
    assert mpcore.Policy.load(again) == mpcore.Policy("bf16", slots=slots)


@pytest.mark.parametrize("slots", ["fp16", 8, None])
def test_other_choices_are_refused(slots):
    with pytest.raises(mpcore.ConfigError, match="slots: expected one of 'fp32', 'bf16', '8bit'"):
        mpcore.Policy("bf16", slots=slots)
