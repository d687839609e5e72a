"""Configs as people type and save them, and files that are no configs at all."""

import contextlib
import json
import os
import random

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from mpcore import ConfigError, LossScale, Policy
from mpcore.config import files
from mpcore.config.syntax import loose_json, loose_yaml

EXPECTED = Policy("fp16", keep_fp32=["*.bias"], loss_scale=LossScale(init_scale=1024, consecutive=True))
CLEAN = {
    "toml": '# réglage\ndtype = "fp16"\nkeep_fp32 = ["*.bias"]\n[loss_scale]\ninit_scale = 1024\nconsecutive = true\n',
    "yaml": "# réglage\ndtype: fp16\nkeep_fp32: ['*.bias']\nloss_scale:\n  init_scale: 1024\n  consecutive: true\n",
    "json": '// réglage\n{"dtype": "fp16", "keep_fp32": ["*.bias"],\n"loss_scale": {\n  "init_scale": 1024,\n'
    '  "consecutive": true\n}}\n',
}
HABITS = {
    "windows": lambda text: text.replace("\n", "\r\n"),
    "old mac": lambda text: text.replace("\n", "\r"),
    "capitals": lambda text: text.upper().replace("BIAS", "bias"),
    "python": lambda text: text.replace("true", "True").replace('"', "'"),
    "quoted": lambda text: text.replace("1024", '" 1024"').replace("true", '"true"'),
    "exponent": lambda text: text.replace("1024", "1.024e3"),
    "dashes": lambda text: text.replace("_", "-"),
    "commas": lambda text: text.replace("true", "true,").replace("]", ",]", 1),
    "comments": lambda text: text.replace("true", 'true  # it\'s "on", {really}'),
    "tabs": lambda text: text.replace("  ", "\t"),
    "pasted": lambda text: f"```text\n{text}```\n".replace(" ", "\xa0"),
}


@pytest.fixture
def load(tmp_path):
    def load(content, suffix):
        (path := tmp_path / f"config.{suffix}").write_bytes(content.encode() if isinstance(content, str) else content)
        return files.read(path).policy

    return load


@pytest.mark.parametrize("syntax", CLEAN)
def test_habits_encodings_and_wrong_suffixes_change_nothing(load, syntax):
    text = CLEAN[syntax]
    for name, habit in HABITS.items():
        assert load(habit(text), syntax) == EXPECTED, name
    for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"):
        assert load(text.encode(encoding), syntax) == EXPECTED, encoding
    for suffix in (*CLEAN, "txt"):
        assert load(text, suffix) == EXPECTED, suffix


@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        (
            "json",
            "{ /* Hjson */\n out: s3://a/b c\n dir: 'C:\\logs'\n fp16: {\n enabled: true // on\n loss_scale: 8\n}}",
        ),
        ("json", "fp16: {\n enabled: true\n loss_scale: 8\n}\nnote: '''\ntwo\nlines'''"),
        ("json", "{\u201cfp16\u201d: {\u201cenabled\u201d: True, \u201closs_scale\u201d: 8}}"),
        ("yaml", "---\nbase: &base {enabled: yes, loss_scale: 4}\nfp16:\n  <<: *base\n  loss_scale: !!int 8\n...\n---"),
        ("toml", "fp16 = {enabled = TRUE, loss_scale = 8, }"),
    ],
)
def test_the_dialects_of_each_syntax(load, suffix, text):
    assert load(text, suffix) == Policy("fp16", master="copy", loss_scale=8)


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(25))
TOWER = "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(100))
REFUSALS = [
    ("yaml", LAUGHS, "at most 50,000 values"),
    ("yaml", TOWER, "at most 32 levels"),
    ("yaml", "a: &a [*a]", "no earlier anchor"),
    ("yaml", "a: " + "[" * 400_000, "nest"),
    ("json", '{"a":' * 100_000, "at most 32 levels"),
    ("toml", "a = " + "[" * 40_000, "at most 32 levels"),
    ("toml", "a" + ".a" * 400_000 + " = 1", "at most 32 levels"),
    ("toml", 'x = {a = """ " """, b' + ".b" * 400_000 + " = 1}", "at most 32 levels"),
    ("json", '{"a": [' + "1," * 60_000 + "]}", "at most 50,000 values"),
    ("toml", "dtype = 0x" + "f" * 5000, "an integer is too large"),
    ("json", " " * 1_000_001, "at most 1,000,000 bytes"),
    ("json", '{"dtype": "fp16", "dtype": "bf16"}', "'dtype' appears twice"),
    ("json", '{"dtype": "fp16", "DType": "bf16"}', "'DType' appears twice"),
    ("yaml", "dtype: fp16\ndtype: bf16", "line 2: the key 'dtype' appears twice"),
    ("toml", 'dtype = "fp16"\ndtype = "bf16"\n', "line 2"),
    ("yaml", "dtype: fp16\n---\ndtype: bf16", "one YAML document, found 2"),
    ("yaml", "dtype: fp16\nkeep_fp32: [*.bias]", "line 2: .*needs quotes"),
    ("yaml", "a:\n  b: 1\n\tc: 2", "line 3: .*not tabs"),
    ("json", '{"fp16": {"enabled": true,\n "loss_scale": 10', "line 2: it ends too early"),
    ("json", '{"fp16": {"enabled": true,\n "loss_scale": 1,024}}', "line 2"),
    ("json", '{"dtype": "fp16", /* "master": "param"}', "never closed"),
    ("json", '{"dtype": "fp16", "loss_scale": , "master": "param"}', "line 1"),
    ("json", "[1, 2]", "expected keys with values"),
    ("yaml", b"dtype: fp16\nkeep_fp32: [t\xeate]", "Save the file as UTF-8"),
    ("yaml", b"PK\x03\x04\x00\x00\x08", "a binary file"),
]


@pytest.mark.parametrize(("suffix", "text", "message"), REFUSALS, ids=range(len(REFUSALS)))
def test_a_broken_or_boundless_file_is_refused(load, suffix, text, message):
    with pytest.raises(ConfigError, match=message):
        load(text, suffix)


def test_no_tag_runs_code(load, tmp_path):
    with pytest.raises(ConfigError, match="found the tag"):
        load(f"dtype: !!python/object/apply:os.mkdir ['{tmp_path}/made']", "yaml")
    assert not (tmp_path / "made").exists()


def test_what_is_no_file_is_refused(tmp_path):
    for path, message in [(tmp_path, "a folder"), (os.devnull, "a device"), (tmp_path / "x", "No such"), (3, "a path")]:
        with pytest.raises(ConfigError, match=message):
            Policy.load(path)


DOCUMENTS = st.dictionaries(
    st.text(),
    st.recursive(
        st.none() | st.text(), lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=8
    ),
    max_size=4,
)


@settings(derandomize=True, deadline=None, max_examples=80)
@given(DOCUMENTS, st.booleans(), st.sampled_from([None, 2]))
def test_what_stock_writers_write_is_read_unchanged(document, escaped, indent):
    assert loose_json.parse(json.dumps(document, ensure_ascii=escaped, indent=indent)) == document
    if "<<" not in str(document):
        assert loose_yaml.parse(yaml.safe_dump(document, default_flow_style=escaped)) == document


SEEDS = [
    *CLEAN.items(),
    ("json", '{"fp16": {"enabled": true, "type": "fp16", "loss_scale": 0, "hysteresis": 2}, "gradient_clipping": 1}'),
    ("toml", "zero_optimization = {stage = 1}\n[amp]\nenabled = true\nopt_level = 'O2'\nmin_loss_scale = 2\n"),
    ("yaml", "mixed_precision: &p fp16\ndistributed_type: DEEPSPEED\ndeepspeed_config:\n  deepspeed_config_file: x\n"),
    (
        "yaml",
        "common: {fp16: true}\ndistributed_training: {distributed_world_size: 4}\noptimization: {update_freq: [2]}",
    ),
]
SPLINTERS = [
    *(bytes([byte]) for byte in b"{}[]:,#'\"\\\n\t-=.*&!?|>%\0\x1b\xff0"),
    *(b"null", b"inf", b"nan", b"1e999", b"0x" + b"f" * 5000, b"9" * 5000, b"2**999", b"<<: ", b"*p", b"/*", b"'''"),
    *(b"\\ud800", b"\\u0000", b"\\U99999999", b"[]", b"{}", b"1979-05-27", b"~nobody"),
]


def mutate(data, chance):
    for _ in range(chance.randint(1, 3)):
        start = chance.randrange(len(data) + 1)
        data = data[:start] + chance.choice([b"", *SPLINTERS]) + data[start + chance.choice([0, 0, 1, 4, 6]) :]
    return data


def test_only_our_errors_come_of_mutated_files(load):
    chance, loaded = random.Random(0), 0
    for suffix, text in SEEDS * 200:
        try:
            loaded += isinstance(load(mutate(text.encode(), chance), suffix), Policy)
        except ConfigError as error:
            if not str(error).isprintable():
                raise
    assert loaded > 50


KEYS = st.sampled_from([
    "dtype", "master", "keep_fp32", "loss_scale", "like", "init_scale", "fp16", "bf16", "amp", "torch_autocast", "type",
    "opt_level", "precision", "min_loss_scale", "initial_scale_power", "zero_optimization", "stage", "common", "--fp16",
    "gradient_clipping", "mixed_precision", "deepspeed_config", "deepspeed_config_file", "optimization", "update_freq",
])  # fmt: skip
VALUES = st.sampled_from([True, False, None, "auto", "fp16", "O3", "", 0, -1, 8, 1e39, 10**400, [], [[1]], "\x1b"])


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.dictionaries(KEYS, VALUES | st.dictionaries(KEYS | st.just("enabled"), VALUES, max_size=3), max_size=3))
def test_any_value_under_any_key_gives_a_policy_or_our_error(tmp_path_factory, document):
    (path := tmp_path_factory.getbasetemp() / "any.json").write_text(json.dumps(document))
    with contextlib.suppress(ConfigError):
        assert isinstance(files.read(path).policy, Policy)
