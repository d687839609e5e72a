"""Names and layouts between frameworks, without any framework."""

import ast

import numpy as np
import pytest

import mpcore
from mpcore._stats import Progress
from mpcore.checkpoint import schema
from mpcore.checkpoint.moving.fitting import Fit, counterparts
from mpcore.checkpoint.moving.layouts import usual_axes
from mpcore.checkpoint.moving.matching import Guide, LiveTensor
from mpcore.checkpoint.tensor import from_numpy

TO_JAX, SAME = ("torch", "jax"), ("torch", "torch")


def entry(shape, axes=None):
    return schema.Entry(from_numpy(np.random.default_rng(0).random(shape, np.float32)), axes)


def fit(saved, live, frameworks=TO_JAX, **options):
    return Fit(saved, [LiveTensor([name], shape) for name, shape in live.items()], Guide.of(**options), frameworks)


@pytest.mark.parametrize(
    ("saved", "live"),
    [
        ("0.weight", "layers_0.scale"),
        ("body.2.weight", "body.layers.2.scale"),
        ("blocks.10.norm.bias", "blocks_10.norm.bias"),
        ("bn.running_var", "batch_stats.bn.var"),
        ("weight", "params.scale"),
    ],
)
def test_names_that_are_one(saved, live):
    assert fit({saved: entry(2)}, {live: (2,)}).sources == {live: (saved,)}


def test_a_name_that_could_be_either_is_neither():
    with pytest.raises(mpcore.CheckpointError, match="names do not match"):
        fit({"a.weight": entry(2)}, {"a.scale": (2,), "a.gamma": (2,)}, strict=False)
    with pytest.raises(mpcore.CheckpointError, match="names do not match"):
        fit({"a.weight": entry(2)}, {"a.scale": (2,)}, SAME)


@pytest.mark.parametrize("seed", range(30))
def test_a_proposal_is_a_rename_that_loads(seed):
    random = np.random.default_rng(seed)
    saved, live, expected = {}, {}, {}
    for k in range(random.integers(1, 14)):
        size = tuple(map(int, random.integers(2, 4, 2)))
        path = random.choice([f"net.{2 * k}", f"fc{k}", f"net.block{k}.fc"])
        saved |= {f"{path}.weight": entry(size, ("out", "in")), f"{path}.bias": entry(size[0])}
        live |= {f"Dense_{k}.kernel": size[::-1], f"Dense_{k}.bias": size[:1]}
        expected[path] = f"Dense_{k}"
    live = dict(sorted(live.items()))
    with pytest.raises(mpcore.CheckpointError, match="check it") as caught:
        fit(saved, live)
    assert ast.literal_eval(str(caught.value).rpartition("rename=")[2]) == expected
    assert fit(saved, live, rename=expected).sources.keys() == live.keys()


@pytest.mark.parametrize("space", [(), ("w",), ("h", "w"), ("d", "h", "w")])
def test_counterparts_go_there_and_back(space):
    saved = {"conv.weight": entry((2, 3, 4, 5, 6)[: 2 + len(space)], ("out", "in", *space)), "bn.weight": entry(2)}
    saved["bn.bias"], now, seen = entry(2), saved, []
    for frameworks in [("torch", "jax"), ("jax", "mxnet"), ("mxnet", "torch")]:
        live = list(counterparts(now, frameworks).values())
        tensors = Fit(now, live, Guide.of(), frameworks).tensors
        seen.append(now := {x.names[0]: schema.Entry(tensors[x.names[0]], x.axes) for x in live})
    assert list(seen[0]) == ["conv.kernel", "bn.scale", "bn.bias"]
    assert list(seen[1]) == ["conv.weight", "bn.gamma", "bn.beta"]
    assert seen[0]["conv.kernel"].tensor.shape == (*(4, 5, 6)[: len(space)], 3, 2)
    np.testing.assert_equal(*({name: x.tensor.fetch() for name, x in each.items()} for each in (now, saved)))


@pytest.mark.parametrize(
    ("saved", "live"),
    [
        ({"a.weight": entry((2, 2), ("index", "feature"))}, {"a.kernel": (2, 2)}),
        ({"a.weight": entry((2, 2, 2, 2))}, {"ConvTranspose_0.kernel": (2, 2, 2, 2)}),
        ({"a.weight": entry((2, 2), ("out", "in"))}, {"a.w": (2, 2)}),
    ],
)
def test_a_layout_that_nothing_shows_is_not_guessed(saved, live):
    with pytest.raises(mpcore.CheckpointError, match="Pass layout="):
        fit(saved, live, rename={"a.weight": next(iter(live))})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layout": {"w": "a b -> b a"}}, "layout: expected a mapping"),
        ({"layout": {"w": lambda w: w.reshape(5)}}, r"layout\['w'\].* fails: ValueError"),
        ({"layout": {"w": lambda w: None}}, "it returned None"),
        ({"layout": {"w": lambda w: w.T}}, r"expected shape \(2, 3\).* what its layout= gives"),
        ({"rename": {"w": []}}, "rename: expected a mapping"),
        ({"rename": {"v": "w"}}, "gives both 'w', 'v'"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(mpcore.Error, match=message):
        fit({"w": entry((2, 3)), "v": entry((2, 3))}, {"w": (2, 3)}, SAME, strict=False, **options)


def test_state_follows_a_sum_as_a_mean_and_no_shift_at_all():
    saved = {"a": entry(3), "b": entry(3)}
    states = {name: schema.State(1, {"m": x.tensor}) for name, x in saved.items()}
    optimizer = schema.Optimizer(Progress.start(mpcore.Policy("fp32")), [], states)
    summed = fit(saved, {"c": (3,)}, rename={"a": "c", "b": "c"}, layout={"c": np.add})
    np.testing.assert_equal(summed.tensors["c"].fetch(), 2 * saved["a"].tensor.fetch())
    with pytest.warns(UserWarning, match="does more than rearrange"):
        np.testing.assert_equal(summed.optimizer(optimizer).state["c"].slots["m"].fetch(), saved["a"].tensor.fetch())
    with pytest.raises(mpcore.CheckpointError, match="shifts or negates"):
        fit(saved, {"a": (3,), "b": (3,)}, layout={"a": lambda w: w - 1}).optimizer(optimizer)


def net(*layers):
    """The two sides of a net. A layer is (inputs, outputs, *kernel size), or the width of a norm."""
    saved, live = {}, {}
    for index, layer in enumerate(layers):
        if isinstance(layer, int):
            saved[f"norm{index}.weight"], live[f"norm{index}.scale"] = entry(layer, ("out",)), (layer,)
            continue
        inputs, outputs, *size = layer
        name = f"{'conv' if size else 'fc'}{index}"
        saved[f"{name}.weight"] = entry((outputs, inputs, *size), usual_axes("torch", 2 + len(size)))
        saved[f"{name}.bias"] = entry(outputs, ("out",))
        live |= {f"{name}.kernel": (*size, inputs, outputs), f"{name}.bias": (outputs,)}
    return saved, dict(sorted(live.items()))


@pytest.mark.parametrize(
    ("layers", "doubtful"),
    [
        pytest.param([(1, 3, 3, 3), (12, 5), (5, 2)], ["fc1.kernel"], id="plain"),
        pytest.param([(2, 3, 5), (12, 2)], ["fc1.kernel"], id="one dimension"),
        pytest.param([(1, 12, 3, 3), (12, 3, 3, 3), (12, 2)], ["fc2.kernel"], id="as wide as an earlier convolution"),
        pytest.param([(1, 3, 3, 3), (12, 5), (5, 1), (12, 5)], ["fc1.kernel", "fc3.kernel"], id="two heads"),
        pytest.param([(12, 2), (1, 3, 3, 3)], ["fc0.kernel"], id="built out of order"),
        pytest.param(
            [(1, 3, 3, 3), (12, 2), (2, 12), (3, 1, 3, 3)], ["fc1.kernel", "fc2.kernel", "fc2.bias"], id="autoencoder"
        ),
        pytest.param([(1, 3, 3, 3), (3, 6, 3, 3), (6, 12), (12, 2)], [], id="pooled"),
        pytest.param([(3, 4, 2, 2), (4, 16), (8, 4), (4, 2)], [], id="patches and a gated layer"),
        pytest.param([(5, 4, 2), (5, 4, 3), (5, 4, 4), (12, 2)], [], id="parallel convolutions"),
        pytest.param([(1, 4, 3, 3), (4, 2, 3, 3), (6, 2, 3, 3), 8, (8, 2)], [], id="dense connections"),
        pytest.param([(4, 16), (16, 16), (3, 4, 3, 3), (16, 4), (4, 4, 3, 3)], [], id="a time embedding"),
    ],
)
def test_a_dense_layer_beside_a_flatten_needs_a_layout_and_no_other_does(layers, doubtful):
    saved, live = net(*layers)
    if doubtful:
        with pytest.raises(mpcore.CheckpointError, match=f"sizes, {', '.join(map(repr, doubtful))} may follow a flat"):
            fit(saved, live, strict=False)
    assert fit(saved, live, layout=dict.fromkeys(doubtful, np.transpose)).tensors.keys() == live.keys()


def test_a_flatten_is_in_doubt_on_the_way_back_but_not_between_like_frameworks_or_for_a_comparison():
    saved, live = net((1, 3, 3, 3), (12, 2))
    model = [LiveTensor([name], x.tensor.shape, x.axes) for name, x in saved.items()]
    from_flax = {name: entry(shape) for name, shape in live.items()}
    with pytest.raises(mpcore.CheckpointError, match=r"'fc1\.weight' may follow a flatten"):
        Fit(from_flax, model, Guide.of(), ("jax", "torch"))
    assert len(Fit(from_flax, model, Guide.of(), ("jax", "torch"), only_compares=True).tensors) == 4
    assert len(Fit(saved, model, Guide.of(), ("mxnet", "torch")).tensors) == 4


def test_a_square_weight_without_axes_is_refused_where_the_model_has_other_than_standard_layers():
    live = {"a.kernel": (2, 2), "b.kernel": (2, 3)}
    with pytest.warns(UserWarning, match="as in a standard layer"):
        fit({"a.weight": entry((2, 2)), "b.weight": entry((3, 2))}, live)
    for other, layout in [(entry((3, 2), ("out", "in")), {}), (entry((2, 3)), {"b.kernel": np.array})]:
        with pytest.raises(mpcore.CheckpointError, match=r"'a\.kernel'.* no standard layer's"):
            fit({"a.weight": entry((2, 2)), "b.weight": other}, live, layout=layout)
