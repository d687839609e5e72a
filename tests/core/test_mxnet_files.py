"""The reader of MXNet's files, with no MXNet."""

import pickle
import struct
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import mpcore
from mpcore.checkpoint.parsers import inert_pickle, mxnet_files
from mpcore.checkpoint.values import resolve
from tests.fuzzing import mutations

DATA = Path(__file__).parents[1] / "data" / "mxnet"


def test_the_file_that_mxnet_cannot_load_is_read():
    saved = mxnet_files.read_states(DATA / "lamb2_amp.states")
    assert (saved.optimizer.name, saved.optimizer.attributes["wd"]) == ("LAMB2", 0.01)
    assert saved.counts == dict.fromkeys(range(4), 7)
    assert [[slot.shape for slot in state] for state in saved.states.values()] == [[(10,)] * 2, [(10, 10)] * 2] * 2
    assert (saved.states[1][1].numpy() > 0).all()


def test_a_scheduler_is_read_and_an_optimizer_may_be_absent():
    assert mxnet_files.read_states(DATA / "s_adam.states").scheduler.name == "FactorScheduler"
    assert mxnet_files.read_states(DATA / "s_nodump.states").optimizer is None


def test_every_dtype_and_storage_type_is_read():
    arrays = mxnet_files.read_params(DATA / "all.params")
    for name in ["float32", "float64", "float16", "uint8", "int32", "int8", "int64"]:
        np.testing.assert_array_equal(arrays[name].numpy(), np.arange(6, dtype=name).reshape(2, 3), strict=True)
    assert arrays["bf"].numpy().ravel().tolist() == list(range(6))
    assert [arrays["rs"].numpy().tolist(), arrays["csr"].numpy().tolist()] == [[[0, 0], [1, 2]], [[0, 0], [1, 2]]]


@pytest.mark.parametrize("protocol", range(6))
def test_every_protocol_is_read(protocol, path):
    value = {0: (None, [1, 2**70, -0.5, "é"], {"a": True}, (), np.float64(0.25)), 1: None}
    path.write_bytes(pickle.dumps(value, protocol))
    assert mxnet_files.kind(path) == "states" or protocol == 1
    assert mxnet_files.read_states(path).states == value


def test_nothing_that_a_pickle_names_is_run(path, tmp_path):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    path.write_bytes(pickle.dumps({0: Trap()}))
    assert isinstance(mxnet_files.read_states(path).states[0], inert_pickle.Inert)
    assert not (tmp_path / "ran").exists()


def shared_many_times():
    value = []
    for _ in range(40):
        value = [value, value]
    return pickle.dumps({0: value})


def with_shape(*shape):
    data = (DATA / "s_adam.states").read_bytes()
    return data.replace(struct.pack("<iqq", 2, 2, 3), struct.pack("<iqq", *shape))


@pytest.mark.parametrize(
    "content",
    [
        lambda: b"\x80\x04\x8e" + struct.pack("<Q", 2**62),
        lambda: b"\x80\x04}K\x00)" + b"\x85" * 100_000 + b"s.",
        lambda: b"\x80\x04})" + b"\x85" * 100_000 + b"Ns.",
        lambda: b"\x80\x04}K\x00]\x94h\x00as.",
        lambda: b"\x80\x04Nr\xff\xff\xff\x7f.",
        shared_many_times,
        lambda: with_shape(2, 2**40, 2**40),
        lambda: with_shape(2, 2**10, 2**10),
        lambda: with_shape(2, -2, -3),
        lambda: with_shape(2**30, 2, 3),
    ],
    ids=["bytes", "deep", "deep-key", "cycle", "memo", "shared", "huge", "large", "negative", "rank"],
)
def test_absurd_sizes_and_nesting_are_refused(content, path):
    path.write_bytes(content())
    with pytest.raises(mpcore.CheckpointError):
        mxnet_files.read_states(path)


@pytest.mark.parametrize("name", ["lamb2_amp.states", "s_adam.states", "all.params"])
def test_damage_raises_only_our_own_error(name, path):
    for data in mutations((DATA / name).read_bytes(), 1000):
        path.write_bytes(data)
        with suppress(mpcore.CheckpointError):
            read = mxnet_files.read_params(path) if name.endswith("params") else mxnet_files.read_states(path).states
            resolve(read, lambda stored: stored.fetch())


def test_the_first_format_of_arrays_has_no_version(path):
    values = np.arange(6, dtype=np.float32).reshape(2, 3)
    array = struct.pack("<IIIiii", 2, 2, 3, 1, 0, 0) + values.tobytes()
    path.write_bytes(struct.pack("<QQQ", 0x112, 0, 1) + array + struct.pack("<QQ", 1, 1) + b"w")
    np.testing.assert_equal(mxnet_files.read_params(path)["w"].numpy(), values)
