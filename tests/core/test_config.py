"""What configs mean: mpcore's own, DeepSpeed's and accelerate's."""

import json
import re
import warnings
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mpcore import ConfigError, LossScale, Policy
from mpcore._policy import scale_settings
from mpcore.config import files

PUBLIC = Path(__file__).parents[3] / "shared" / "public" / "configs"
TORCH, BF16_WEIGHTS = LossScale.like("torch"), Policy("bf16", master="copy")
STATIC = Policy("fp16", master="copy", loss_scale=8)


def deepspeed(power=16, window=1000, floor=1, **changes):
    scale = LossScale.like("deepspeed", init_scale=2.0**power, growth_interval=window, min_scale=floor, **changes)
    return Policy("fp16", master="copy", loss_scale=scale)


@pytest.fixture
def read(tmp_path):
    def read(content, precision=None, name="config.yaml"):
        (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
        return files.read(tmp_path / name, precision)

    return read


SCALES = st.builds(
    LossScale,
    init_scale=st.floats(1, 2**24),
    growth_factor=st.floats(1, 1e30),
    backoff_factor=st.floats(1e-300, 1),
    growth_interval=st.integers(1, 2**31 - 1),
    consecutive=st.booleans(),
    min_scale=st.floats(2.0**-126, 1),
)
AWKWARD = ["*.bias", "0", "no", "null", "~", "1e3", "True", "a, b", "a,", "# x", "//", "[0-3].é", '"', "'", "\\", ""]
GLOBS = st.sampled_from(AWKWARD) | st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\xa0\ufffd"))


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.sampled_from([("fp16", "copy"), ("fp32", "param"), ("bf16", "split"), ("fp16", "stochastic")]),
    st.lists(GLOBS, max_size=4),
    SCALES | st.sampled_from(["auto", None]) | st.floats(2.0**-126, 2.0**127),
    st.none() | st.floats(1e-30, 1e30),
)
def test_any_policy_comes_back_from_every_syntax(tmp_path_factory, kind, globs, scale, clip_norm):
    policy = Policy(kind[0], master=kind[1], keep_fp32=globs, loss_scale=scale, clip_norm=clip_norm)
    for suffix in (".toml", ".json", ".YAML"):
        policy.save(path := tmp_path_factory.getbasetemp() / f"policy{suffix}")
        assert Policy.load(path) == policy


def test_saved_files_suit_the_stock_parsers(tmp_path):
    import tomllib

    import yaml

    for name, parse in {"p.toml": tomllib.loads, "p.json": json.loads, "p.yml": yaml.safe_load}.items():
        Policy("fp16", keep_fp32="*.bias", loss_scale=LossScale(min_scale=1e-10)).save(tmp_path / name)
        found = parse((tmp_path / name).read_text())
        assert (found["keep_fp32"], found["loss_scale"]["min_scale"]) == (["*.bias"], 1e-10)


def test_a_save_that_fails_changes_nothing(tmp_path):
    Policy("bf16").save(path := tmp_path / "p.toml")
    for policy, target, message in [
        (Policy("fp16"), tmp_path / "p.ini", r"'\.toml'.*found '\.ini'"),
        (Policy("fp16"), tmp_path / "absent" / "p.toml", "No such file"),
        (Policy("fp16", keep_fp32="a\xa0b"), path, "would not load as it is"),
        (Policy("fp16", keep_fp32="\ud800"), path, "surrogates"),
        (Policy("fp16"), None, "expected a path"),
    ]:
        with pytest.raises(ConfigError, match=message):
            policy.save(target)
    assert (list(tmp_path.iterdir()), Policy.load(path)) == ([path], Policy("bf16"))


@pytest.mark.parametrize(
    ("content", "precision", "expected"),
    [
        ("dtype: half", None, Policy("fp16")),
        ("precision: 16\nloss_scale: 2**10", "float16", Policy("fp16", loss_scale=1024)),
        ("dtype: auto\nkeep_fp32: [0, head]", "bf16", Policy("bf16", keep_fp32=["0", "head"])),
        ("dtype: bf16\nloss_scale: dynamic", None, Policy("bf16", loss_scale=LossScale())),
        ("dtype: fp16\nloss_scale: off", None, Policy("fp16", loss_scale=None)),
        ("dtype: fp16\nloss_scale: {like: DeepSpeed, growth_interval: 5}\nmaster: copy", None, deepspeed(window=5)),
        ("dtype: bf16\nclip_norm: 0.5", None, Policy("bf16", clip_norm=0.5)),
        ("dtype: bf16\nclip_norm: none", None, Policy("bf16")),
        ({"train_batch_size": 8, "gradient_clipping": "0.5"}, None, Policy("fp32", clip_norm=0.5)),
        *[({"train_batch_size": 8, "gradient_clipping": x}, None, Policy("fp32")) for x in (0, -1, "auto", None)],
        ("deepspeed_config: {gradient_clipping: 2}", None, Policy("fp32", clip_norm=2)),
        ({"fp16": {"enabled": True, "consecutive_hysteresis": True}}, None, deepspeed(consecutive=True)),
        ({"fp16": {"enabled": 1, "min_loss_scale": 0}}, None, deepspeed(floor=2.0**-126)),
        ({"fp16": {"enabled": True, "loss_scale": "8"}}, None, STATIC),
        ({"fp16": {"enabled": "false"}, "bfloat16": {"enabled": True}}, None, BF16_WEIGHTS),
        ({"fp16": {"enabled": True}, "bf16": {"enabled": "auto"}}, None, deepspeed()),
        ({"fp16": {"enabled": "auto"}}, "bf16", BF16_WEIGHTS),
        ({"fp16": {"enabled": "auto"}}, "fp32", Policy("fp32")),
        ({"train_batch_size": 8}, None, Policy("fp32")),
        ({"train_batch_size": 8, "precision": "bfloat16"}, None, BF16_WEIGHTS),
        ({"bf16": {"enabled": True, "bf16_master_weights_and_grads": True}}, None, Policy("bf16", master="stochastic")),
        ({"amp": {"enabled": True}}, None, Policy("fp16", master="param", loss_scale=LossScale.like("apex"))),
        (
            {"amp": {"enabled": True, "opt_level": "O2", "loss_scale": 64}},
            None,
            Policy("fp16", master="copy", loss_scale=64),
        ),
        ({"torch_autocast": {"enabled": True, "dtype": "torch.bfloat16"}}, None, Policy("bf16", master="param")),
        ("mixed_precision: no", None, Policy("fp32")),
        ({"mixed_precision": False}, None, Policy("fp32")),
        ("mixed_precision: fp16", None, Policy("fp16", master="param", loss_scale=TORCH)),
        ("distributed_type: MULTI_GPU\nfp16: true", None, Policy("fp16", master="param", loss_scale=TORCH)),
        ("distributed_type: FSDP", "bf16", Policy("bf16", master="param")),
        ("distributed_type: DEEPSPEED\nmixed_precision: fp16", None, deepspeed()),
    ],
)
def test_a_config_gives_its_policy(read, content, precision, expected):
    assert read(content, precision).policy == expected


@pytest.mark.parametrize(
    ("content", "precision", "message"),
    [
        ("dtype: fp16\nmastr: param", None, "found 'mastr'. Did you mean 'master'"),
        ("dtype: fp16\nloss_scale: {init_scal: 4}", None, "Did you mean 'init_scale'"),
        ("dtype: fp16\nloss_scale:", None, "loss_scale: expected 'auto'"),
        ("dtype: fp16\nloss_scale:\n  init_scale: 1,024", None, "loss_scale.init_scale: .*'1,024'"),
        ("dtype: fp16\nloss_scale: {growth_interval: 0}", None, "growth_interval: expected a whole number"),
        ("dtype: fp16", "bf16", "dtype chooses fp16, but bf16 was asked for"),
        ("master: param", None, "dtype is missing"),
        ("dtype: fp16\nclip_norm: 0", None, "clip_norm: expected a positive number"),
        ({"train_batch_size": 8, "gradient_clipping": "1,5"}, None, "gradient_clipping: expected a number"),
        ("learning_rate: 1", None, "expected a policy.*found the keys 'learning_rate'"),
        ("# nothing", None, "an empty file"),
        *[
            ({"fp16": {"enabled": True, key: value}}, None, f"fp16.{key}: expected")
            for key, value in [
                ("loss_scale", float("inf")), ("loss_scale", -1), ("loss_scale", True), ("loss_scale_window", 0),
                ("hysteresis", 1.5), ("initial_scale_power", 128), ("min_loss_scale", 2**17), ("enabled", "maybe"),
            ]
        ],
        ({"fp16": {"enabled": "auto"}}, None, "'auto' in fp16.enabled .*--precision"),
        ({"fp16": {"enabled": "auto"}, "bf16": {"enabled": False}}, "bf16", "bf16.enabled is false"),
        ({"fp16": {"enabled": True}, "bf16": {"enabled": True}}, "fp16", "both true"),
        ({"fp16": {"enabled": True, "type": "bfloat16"}}, None, "fp16.enabled says fp16, but fp16.type says bf16"),
        ('{"fp16": {"enabled": ${USE_FP16}}}', None, "placeholder"),
        ("train_batch_size: 8\nfp16:\nenabled: true", None, "Indent it"),
        ("mixed_precision: FP8", None, "fp8 is not supported"),
        ("common: {fp16: true, fp16_init_scale: 8}", None, r"LossScale.like\('fairseq', init_scale=8, min"),
        ("--fp16: true\n--hysteresis: 3", None, r"LossScale.like\('megatron', hysteresis=3\)"),
    ],
)  # fmt: skip
def test_what_is_undecided_or_impossible_is_named(read, content, precision, message):
    with pytest.raises(ConfigError, match=f"Cannot load '.*config.yaml': .*{message}"):
        read(content, precision)


def test_one_warning_has_a_note_on_each_ignored_key_and_each_difference(tmp_path):
    config = {"fp16": {"enabled": True, "hysterisis": 3}, "bf16": {"loss_scale": 0}, "gradient_clipping": 0.5, "x": 1}
    (path := tmp_path / "ds.json").write_text(json.dumps(config))
    with pytest.warns(UserWarning, match="deepspeed") as caught:
        assert Policy.load(path) == replace(deepspeed(), clip_norm=0.5)
    ((text, where),) = [(str(warning.message), warning.filename) for warning in caught]
    assert re.findall(r"'(\S+)' is ignored", text) == ["fp16.hysterisis", "bf16.loss_scale"]
    assert all(part in text for part in ("Did you mean 'hysteresis'", "one step more"))
    assert where == __file__


@pytest.mark.parametrize(
    ("content", "is_noted"),
    [
        ("bf16: {enabled: true}", True),
        ("deepspeed_config: {zero_stage: 2}", True),
        ("deepspeed_config: {deepspeed_config_file: ds.json}", True),
        ("deepspeed_config: {deepspeed_config_file: ds.json, gradient_clipping: 2}", False),
        ("train_batch_size: 8\ngradient_clipping: 0", False),
        ("mixed_precision: bf16", False),
    ],
)
def test_deepspeeds_two_defaults_for_clipping_are_named_where_a_file_sets_none(read, tmp_path, content, is_noted):
    (tmp_path / "ds.json").write_text('{"train_batch_size": 8}')
    notes = [note for note in read(content).notes.differs if re.search(r"1\.0 since.*was 0.*clip_norm=1\.0", note)]
    assert len(notes) == is_noted


def test_accelerate_leads_to_its_deepspeed_file(read, tmp_path, monkeypatch):
    launcher = "distributed_type: DEEPSPEED\ndeepspeed_config:\n  deepspeed_config_file: ds.json\n"
    with pytest.raises(ConfigError, match=r"'ds\.json', which is not found"):
        read(launcher)
    (tmp_path / "ds.json").write_text('{"fp16": {"enabled": "auto", "initial_scale_power": 9}}')
    with pytest.raises(ConfigError, match=r"ds\.json': 'auto'"):
        read(launcher)
    assert read(launcher + "mixed_precision: fp16").policy == read(launcher, "fp16").policy == deepspeed(9)
    assert read(launcher + "mixed_precision: no").policy == Policy("fp32")

    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    Path("ds.json").write_text('{"bf16": {"enabled": true}}')
    with pytest.raises(ConfigError, match="which differ"):
        read(launcher)
    (tmp_path / "ds.json").unlink()
    assert read(launcher + "mixed_precision: no").policy == BF16_WEIGHTS
    with pytest.raises(ConfigError, match="expected DeepSpeed's keys"):
        read(launcher.replace("ds.json", "config.yaml"))


@pytest.mark.skipif(not PUBLIC.is_dir(), reason="needs the public configs")
@pytest.mark.parametrize(
    ("number", "precision", "expected"),
    [
        *[(number, None, "'auto' in fp16.enabled") for number in (1, 4, 7, 9)],
        (1, "fp16", deepspeed()),
        (2, None, deepspeed()),
        (3, None, Policy("fp16", master="copy", loss_scale=1024)),
        (4, "fp16", deepspeed(32)),
        (6, None, deepspeed()),
        (7, "fp16", deepspeed(window=100, floor=1e-10)),
        (8, None, deepspeed(floor=0.5)),
        (9, "fp16", deepspeed(10)),
        (9, "bf16", BF16_WEIGHTS),
        (10, None, Policy("bf16", master="stochastic")),
        (11, "fp16", "fp16.enabled: .*'CONFIG_FP16_ENABLED'"),
        (12, None, "conflict"),
        (12, "fp16", deepspeed(12)),
        (12, "bf16", BF16_WEIGHTS),
        (13, None, BF16_WEIGHTS),
        (14, None, Policy("fp32")),
        (15, None, deepspeed()),
        (16, None, "zero_stage1_config.json', which is not found"),
        (17, None, "fp8 is not supported"),
        (18, None, r"like\('fairseq', init_scale=4, growth_interval=128, min_scale=1\)"),
        (19, None, r"like\('fairseq', init_scale=128, growth_interval=512, min_scale=1e-08\)"),
        (20, None, r"like\('megatron'\)"),
    ],
)
def test_public_configs_give_their_own_tools_values(number, precision, expected):
    (path,) = PUBLIC.glob(f"{number:02}_*")
    if isinstance(expected, str):
        with pytest.raises(ConfigError, match=expected):
            Policy.load(path, precision=precision)
        return
    with warnings.catch_warnings(action="ignore"):
        policy = Policy.load(path, precision=precision)
    assert policy == replace(expected, clip_norm=1.0 if number in (2, 3, 12, 13, 15) else None)
    assert policy.dtype == "fp16" or scale_settings(policy).max_scale == 1
