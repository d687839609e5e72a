"""Names and layouts between frameworks, without any framework."""

import ast
import contextlib
import cProfile
import warnings

import numpy as np
import pytest

import mpcore
from mpcore._stats import Progress
from mpcore.checkpoint import schema
from mpcore.checkpoint.moving.fitting import Fit, counterparts, regrouped_counterparts
from mpcore.checkpoint.moving.layouts import usual_axes
from mpcore.checkpoint.moving.matching import Guide, LiveTensor, renamed
from mpcore.checkpoint.tensor import Stored, from_numpy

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


def refusal(*arguments, **options):
    """The message, and the `rename` that it proposes."""
    with pytest.raises(mpcore.CheckpointError) as caught:
        fit(*arguments, **options)
    text, _, rename = str(caught.value).partition("one way only: rename=")
    return text, ast.literal_eval(rename or "{}")


def dense(sizes):
    """Both sides of dense layers, from (saved path, live path, inputs, outputs)."""
    saved, live = {}, {}
    for ours, theirs, inputs, outputs in sizes:
        saved |= {f"{ours}.weight": entry((outputs, inputs), ("out", "in")), f"{ours}.bias": entry(outputs)}
        live |= {f"{theirs}.kernel": (inputs, outputs), f"{theirs}.bias": (outputs,)}
    return saved, dict(sorted(live.items()))


@pytest.mark.parametrize("seed", range(30))
def test_a_proposal_has_the_layers_that_their_shapes_tell_apart_and_no_others(seed):
    random = np.random.default_rng(seed)
    sizes = [tuple(map(int, random.integers(2, 5, 2))) for _ in range(random.integers(2, 9))]
    layers = [(f"net.{2 * k}", f"Dense_{other}", *sizes[k]) for k, other in enumerate(random.permutation(len(sizes)))]
    text, rename = refusal(*dense(layers))
    assert rename == {ours: theirs for ours, theirs, *size in layers if sizes.count(tuple(size)) == 1}
    assert ("in several ways" in text) == (len(rename) < len(layers))


def test_a_proposal_follows_the_names_inside_a_module_and_lists_what_they_leave_open():
    layers = [(f"model.{x}.{y}", f"body.{x}.{y}", 2, 2) for x in "ab" for y in "qk"]
    assert refusal(*dense([*layers, ("head", "head", 2, 2)]))[1] == {"model": "body"}
    text, rename = refusal(*dense([("q", "query", 2, 2), ("k", "key", 2, 2)]))
    assert not rename
    assert "'q', 'k' and 'key', 'query' fit one another in several ways" in text


def test_no_proposal_trusts_a_shifted_list_or_gives_one_layers_bias_to_another():
    assert refusal(*dense([(2 * k, f"layers_{k}", 2, 2) for k in range(3)]))[1] == {}
    saved, live = dense([("a", "a", 2, 2), ("b", "b", 2, 2)])
    del saved["a.bias"], live["b.bias"]
    assert refusal(saved, live)[1] == {}


def test_patterns_stack_layers_in_the_order_of_their_numbers_and_take_them_apart():
    values = np.arange(12 * 6, dtype=np.float32).reshape(12, 2, 3)
    saved = {f"h.{k}.fc.weight": schema.Entry(from_numpy(values[k]), ("out", "in")) for k in sorted(range(12), key=str)}
    there = fit(saved, {"scan.dense.kernel": (12, 3, 2)}, rename={"h.{i}.fc": "scan.dense"})
    np.testing.assert_equal(there.tensors["scan.dense.kernel"].fetch(), values.transpose(0, 2, 1))
    states = {name: schema.State(1, {"m": x.tensor}) for name, x in saved.items()}
    averages = {name: x.tensor for name, x in saved.items()}
    moved = there.optimizer(schema.Optimizer(Progress.start(mpcore.Policy("fp32")), [], states, None, averages))
    for tensor in (moved.state["scan.dense.kernel"].slots["m"], moved.averages["scan.dense.kernel"]):
        np.testing.assert_equal(tensor.fetch(), values.transpose(0, 2, 1))

    reads = []
    whole = {"scan.w": schema.Entry(Stored("F32", values.shape, lambda: reads.append(1) or values))}
    options = {"rename": {"scan": "h.{i}"}, "layout": {"h.{i}.w": np.ravel}}
    back = fit(whole, {f"h.{k}.w": (6,) for k in range(12)}, SAME, **options)
    np.testing.assert_equal([back.tensors[f"h.{k}.w"].fetch() for k in range(12)], values.reshape(12, 6))
    assert len(reads) == 1
    text, _ = refusal(whole, {f"h.{k}.w": (6,) for k in range(11)}, SAME, **options)
    assert "not in the model: 'scan.w[11]'" in text


def test_a_stack_that_skips_a_layer_says_so():
    with pytest.warns(UserWarning, match=r"skip some numbers, as in \[0, 1, 3\]"):
        fit({f"h.{k}.bias": entry(2) for k in (0, 1, 3)}, {"scan.bias": (3, 2)}, rename={"h.{i}": "scan"})


@pytest.mark.parametrize(("inputs", "axes"), [(3, None), (2, ("-w", "in", "out"))])
def test_a_transposed_convolution_without_axes_is_known_by_its_bias_or_by_the_live_layer(inputs, axes):
    saved = {"up.weight": entry((inputs, 2, 4)), "up.bias": entry(2)}
    live = [LiveTensor(["up.kernel"], (4, inputs, 2), axes), LiveTensor(["up.bias"], (2,))]
    found = Fit(saved, live, Guide.of(), TO_JAX).tensors["up.kernel"].fetch()
    np.testing.assert_equal(found, saved["up.weight"].tensor.fetch().transpose(2, 0, 1)[::-1])


def test_a_layout_in_doubt_proposes_no_rename():
    saved = {"up.weight": entry((2, 2, 3)), "up.bias": entry(2)}
    with pytest.raises(mpcore.CheckpointError, match=r"to the live one\.$"):
        fit(saved, {"up.kernel": (3, 2, 2), "up.bias": (2,)})


def test_the_longest_and_then_the_most_exact_key_renames():
    rename = {"s{i}.{j}": "stage_{i}.b{j}", "s1.{j}": "first.{j}", "s1.0": "stem", "s{i}.{j}.fc": "fc.{j}.{i}"}
    found = [renamed(name, rename) for name in ("s2.10.w", "s1.3.w", "s1.0.w", "s1.0.fc.w", "s2.x.w")]
    assert found == ["stage_2.b10.w", "first.3.w", "stem.w", "fc.0.1.w", "s2.x.w"]


def test_a_list_meets_a_scan_unaided_only_where_the_ranks_show_one():
    saved = {f"model.layers.{k}.mlp.0.weight": entry((2, 3), ("out", "in")) for k in range(2)}
    stack = fit(saved, {"model.layers.mlp.layers_0.kernel": (2, 3, 2)}).tensors
    model = [LiveTensor([name], (2, 3), ("out", "in")) for name in saved]
    back = Fit({name: schema.Entry(x) for name, x in stack.items()}, model, Guide.of(), ("jax", "torch"))
    np.testing.assert_equal(back.tensors[model[1].names[0]].fetch(), saved[model[1].names[0]].tensor.fetch())
    assert "names do not match" in refusal({"a.0.bias": entry(1)}, {"a.bias": (1,)})[0]


def test_a_weight_that_was_tied_says_that_it_no_longer_is():
    saved = {"a": schema.Entry(entry(2).tensor, None, ("b",))}
    with pytest.warns(UserWarning, match="tied 'a = b', but the model does not"):
        fit(saved, {"a": (2,), "b": (2,)}, SAME)
    fit(saved, {"b": (2,)}, SAME)
    Fit(saved, [LiveTensor(["b", "a"], (2,))], Guide.of(), SAME)


def test_conv1d_is_known_by_its_bias_and_a_square_one_by_its_neighbour():
    saved = {"c_attn.weight": entry((2, 6)), "c_attn.bias": entry(6)}
    saved |= {"c_proj.weight": entry((2, 2)), "c_proj.bias": entry(2)}
    live = {name.replace("weight", "kernel"): x.tensor.shape for name, x in saved.items()}
    np.testing.assert_equal(fit(saved, live).tensors["c_proj.kernel"].fetch(), saved["c_proj.weight"].tensor.fetch())
    assert "Conv1D" in refusal(saved | {"pool.weight": entry((2, 2))}, live | {"pool.kernel": (2, 2)})[0]


def test_conv1d_becomes_a_dense_layer_in_gluon():
    saved, frameworks = {"c_proj.weight": entry((2, 2), ("in", "out"))}, ("torch", "mxnet")
    found = Fit(saved, list(counterparts(saved, frameworks).values()), Guide.of(), frameworks).tensors["c_proj.weight"]
    np.testing.assert_equal(found.fetch(), saved["c_proj.weight"].tensor.fetch().T)


@pytest.mark.parametrize(
    ("target", "name"),
    [("jax", "net_0.rnn_1.backward_rnn.cell.hn.bias"), ("mxnet", "net_0.rnn._unfused.1.r_cell.h2h_bias")],
)
def test_a_recurrent_layer_has_counterparts_without_a_model(target, name):
    shapes = {"weight_ih": (6, 4), "weight_hh": (6, 2), "bias_ih": 6, "bias_hh": 6}
    ends = ("l0", "l0_reverse", "l1", "l1_reverse")
    saved = {f"net.0.rnn.{leaf}_{end}": entry(shape) for leaf, shape in shapes.items() for end in ends}
    taken, live = regrouped_counterparts(saved, Guide.of(), ("torch", target), {"net.0.rnn": "net_0.rnn"})
    assert taken == saved.keys()
    with warnings.catch_warnings(action="ignore"):
        found = Fit(saved, live, Guide.of(), ("torch", target)).tensors[name].fetch()
    np.testing.assert_equal(found[-2:], saved["net.0.rnn.bias_hh_l1_reverse"].tensor.fetch()[-2:])


@pytest.mark.parametrize("prefix", ["h", "other"])
def test_ten_times_the_tensors_take_at_most_twelve_times_the_calls(prefix):
    """Whether they fit, or a proposal is sought."""

    def calls(count):
        saved, live = dense([(f"h.{k}.fc", f"{prefix}_{k}.dense", 3, 3) for k in range(count)])
        saved["conv.weight"], live["conv.kernel"] = entry((3, 1, 2, 2), usual_axes("torch", 4)), (2, 2, 1, 3)
        rename = {f"h.{k}.fc": f"h_{k}.dense" for k in range(count)} | {"x.{i}": "y.{i}"}
        with cProfile.Profile() as profile, contextlib.suppress(mpcore.CheckpointError):
            fit(saved, live, rename=rename)
        return sum(each.callcount for each in profile.getstats())

    calls(1)
    assert calls(200) < 12 * calls(20)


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
        ({"rename": {"{i}.{j}": "w"}}, "same letters in braces"),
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
