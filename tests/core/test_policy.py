import dataclasses
import math

import numpy as np
import pytest

from mpcore import ConfigError, LossScale, Policy
from mpcore._policy import kept_paths, scale_settings


@pytest.mark.parametrize(
    ("name", "spellings"),
    [
        ("fp16", ["float16", "half", " FP16 ", "torch.float16", np.float16, np.dtype("float16")]),
        ("bf16", ["bfloat16", "BF16"]),
        ("fp32", ["float32", "float", np.float32]),
    ],
)
def test_usual_spellings_give_one_value(name, spellings):
    assert {Policy(spelling) for spelling in spellings} == {Policy(name)}
    assert Policy(name).dtype == name


@pytest.mark.parametrize(
    ("key", "options"),
    [
        *[("precision", {"dtype": dtype}) for dtype in ("fp8", "O2", np.float64, float, None, 0.16, "int16")],
        ("master", {"master": "none"}),
        ("keep_fp32", {"keep_fp32": [1]}),
        ("keep_fp32", {"keep_fp32": None}),
        *[("loss_scale", {"loss_scale": scale}) for scale in (0, -1, math.inf, math.nan, "dynamic", True, [])],
    ],
)
def test_an_impossible_option_is_named(key, options):
    with pytest.raises(ConfigError, match=f"{key}: expected .*, found"):
        Policy(**{"dtype": "fp16"} | options)


def test_it_is_a_frozen_value_with_its_arguments_as_attributes():
    policy = Policy("bf16", master="param", keep_fp32=["head"], loss_scale=8)
    assert dataclasses.astuple(policy) == ("bf16", "param", ("head",), 8, None, "fp32")
    assert dataclasses.replace(policy, keep_fp32="*.bias").keep_fp32 == ("*.bias",)
    with pytest.raises(dataclasses.FrozenInstanceError):
        policy.dtype = "fp16"


def test_only_fp16_is_scaled_by_default():
    assert scale_settings(Policy("fp16")) == LossScale()
    assert scale_settings(Policy("bf16")).max_scale == scale_settings(Policy("fp32")).max_scale == 1


def test_a_glob_keeps_what_lies_under_it_and_warns_if_it_keeps_nothing():
    paths = ["head.weight", "header.weight", "blocks.0.mlp.fc.weight", "blocks.0.attn.bias"]
    assert kept_paths(Policy("fp16", keep_fp32=["head", "*.mlp"]), paths) == {paths[0], paths[2]}
    with pytest.warns(UserWarning, match="matches 'haed'"):
        assert kept_paths(Policy("fp16", keep_fp32=["haed", "*.bias"]), paths) == {paths[3]}
