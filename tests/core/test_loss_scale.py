import dataclasses
import json
import math
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mpcore import ConfigError, LossScale
from mpcore._scaler import Clip, Verdict, advance, judge, record, start
from mpcore.kernels import control
from mpcore.rules._graph import NUMPY, evaluate

RECORDED = json.loads((Path(__file__).parents[1] / "data" / "scaler_traces.json").read_text())
OVERFLOW, TRACES = RECORDED["overflow"], RECORDED["traces"]


def scales(loss_scale, overflows):
    state = start(loss_scale)
    return [(state := advance(loss_scale, state, not overflow)).scale for overflow in overflows]


@pytest.mark.parametrize("trace", TRACES, ids=lambda trace: trace["peer"])
def test_every_peers_trace_is_reproduced(trace):
    assert scales(LossScale(**trace["loss_scale"]), OVERFLOW)[: len(trace["scale_after"])] == trace["scale_after"]


@pytest.mark.parametrize(
    ("peer", "index"),
    [
        ("torch", 0),
        ("jmp", 1),
        ("flax", 3),
        ("keras", 4),
        ("apex", 5),
        ("apex.fp16_utils", 8),
        ("DeepSpeed", 9),
        ("megatron", 14),
    ],
)
def test_a_preset_is_its_peers_default(peer, index):
    interval = TRACES[index]["loss_scale"]["growth_interval"]
    assert scales(LossScale.like(peer, growth_interval=interval), OVERFLOW) == TRACES[index]["scale_after"]


def test_a_presets_start_gives_way_to_a_lower_ceiling():
    assert scales(LossScale.like("apex", growth_interval=5, max_scale=4096), OVERFLOW) == TRACES[7]["scale_after"]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *[("init_scale", value) for value in (math.inf, math.nan, -1, 0, 2**25, 10**400, "1024", True)],
        *[("growth_interval", value) for value in (0, 1.5, 2**31, None)],
        ("growth_factor", 0.5), ("backoff_factor", 2), ("backoff_factor", 0), ("hysteresis", 0),
        ("consecutive", "no"), ("min_scale", 0), ("max_scale", math.inf), ("max_skips", -1),
    ],
)  # fmt: skip
def test_an_impossible_option_is_named(key, value):
    with pytest.raises(ConfigError, match=f"{key}: expected .*, found"):
        LossScale(**{key: value})


def test_an_unknown_preset_or_change_lists_the_known_ones():
    with pytest.raises(ConfigError, match=r"'megatron'.*found 'nemo'"):
        LossScale.like("nemo")
    with pytest.raises(ConfigError, match=r"'growth_interval'.*found 'window'"):
        LossScale.like("apex", window=3)


def test_it_is_a_frozen_value():
    assert {LossScale(init_scale=8)} == {LossScale(init_scale=np.float32(8))}
    with pytest.raises(dataclasses.FrozenInstanceError):
        LossScale().init_scale = 1


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.builds(
        LossScale,
        growth_factor=st.floats(1, 1e30),
        backoff_factor=st.floats(1e-30, 1),
        growth_interval=st.integers(1, 3),
        hysteresis=st.integers(1, 3),
        consecutive=st.booleans(),
        min_scale=st.just(2.0**-14) | st.floats(2.0**-126, 1),
        max_scale=st.floats(2.0**16, 2.0**127),
    ),
    st.lists(st.sampled_from([0.0, 1e-3, 1e9, 1e70, math.inf, math.nan]), max_size=25),
)
def test_the_devices_graph_equals_the_host_and_the_scale_stays_normal(loss_scale, totals):
    clip, state, norm = Clip(1.0, 1e-6), start(loss_scale), 0.0
    graph, row = control.decision(loss_scale, clip), control.pack(state, Verdict(True, 1, 0))
    for total in totals:
        verdict = judge(total, state.scale, clip)
        state, norm = record(loss_scale, state, norm, verdict)
        with np.errstate(all="ignore"):
            row = evaluate(graph, NUMPY, [], np.array([*row, total, *graph.constants]))
        np.testing.assert_array_equal(row, control.pack(state, verdict._replace(grad_norm=norm)))
        assert 2.0**-126 <= state.scale <= 2.0**127


def scales_under(loss_scale, norms):
    """The scale after each step, whose gradients have that true norm, or overflow fp16 once they are scaled."""
    state, last, found = start(loss_scale), 0.0, []
    for norm in norms:
        total = (norm * state.scale) ** 2 if norm * state.scale < 65504 else math.inf
        state, last = record(loss_scale, state, last, judge(total, state.scale, None))
        found.append(state.scale)
    return found


@pytest.mark.parametrize("burst", [1, 2, 30])
def test_batches_that_overflow_at_any_scale_do_not_sink_it(burst):
    found = scales_under(LossScale(), [0.01, *[math.nan] * burst] * 30)
    assert (min(found), set(found[len(found) // 2 :])) == (16, {1024})


def test_a_scale_that_sank_all_the_same_comes_back_at_once():
    assert scales_under(LossScale(), [math.nan] * 40 + [0.01])[-2:] == [2**-14, 1024]


@pytest.mark.parametrize(("usual", "large"), [(0.2, 200), (1e-6, 200), (1e-9, 0.5), (0.5, 2e4)])
@pytest.mark.parametrize("period", [1, 9])
def test_batches_that_are_only_large_get_the_scales_of_a_grad_scaler(usual, large, period):
    norms = [*[usual] * period, large] * 300
    assert scales_under(LossScale(), norms) == scales_under(LossScale.like("torch"), norms)


def test_gradients_that_do_grow_still_get_the_scale_that_they_need():
    assert scales_under(LossScale(), [0.5, *[2e5] * 50])[-1] == 0.25
    assert scales_under(LossScale(), [50] * 7 + [200] * 2)[-3:] == [1024, 512, 256]  # With little room, at once.


@pytest.mark.parametrize("loss_scale", [LossScale.like("torch"), LossScale(min_scale=2**-20)])
def test_a_floor_that_was_chosen_leaves_the_sequence_alone(loss_scale):
    assert scales_under(loss_scale, [0.5, math.nan] * 30)[1::2] == [2.0 ** (15 - k) for k in range(30)]
