"""Taking over a plain trainer's state, loading in any order and on any context, and rescuing MXNet's files."""

import itertools
import pickle
import random
from collections import defaultdict, deque, namedtuple
from contextlib import suppress
from operator import call
from pathlib import Path
from types import SimpleNamespace

import mxnet as mx
import numpy as np
import pytest
from mxnet import gluon, nd

import mpcore
import mpcore.mxnet as mp
from mpcore.checkpoint import container, schema
from tests.contract import fixed, random_arrays, tensors
from tests.core.test_mxnet_files import mutations
from tests.on_mxnet.driver import MASTERS, Driver, Run, Weights, policy, trainer_for
from tests.on_mxnet.test_optimizers import lamb2
from tests.references import assert_same_path, gradients_of

DATA = Path(__file__).parents[1] / "data" / "mxnet"
SHAPES = {"a": (2, 3), "b": (2, 3)}
STEPS, START = gradients_of(SHAPES, 1, 5), random_arrays(SHAPES, 0)
UNSCALED = mpcore.Policy("fp16", loss_scale=None)
OPTIMIZERS = {
    "sgd": {"momentum": 0.9},
    "nag": {"momentum": 0.9},
    "adam": {},
    "rmsprop": {"centered": True},
    "adagrad": {},
    "ftrl": {},
}
start = Driver("numba").start


class LAMB2(mx.optimizer.Optimizer):
    """The user's class, with its switches off."""

    def create_state(self, index, weight):
        return nd.zeros_like(weight), nd.zeros_like(weight)

    def update(self, index, weight, grad, state):
        self._update_count(index)
        m, v = state
        m[:], v[:] = 0.9 * m + 0.1 * grad, 0.999 * v + 0.001 * grad * grad
        u = m / (v.sqrt() + 1e-6) + self._get_wd(index) * weight
        weight -= self._get_lr(index) * weight.norm().clip(1e-3, 10) / u.norm() * u


def plain_run(name, dtype="float16", weights=START, contexts=None):
    net = Weights(weights, contexts)
    net.cast(dtype)
    return Run(net, trainer_for(net, name, multi_precision=True, **OPTIMIZERS[name]))


def train(run, steps):
    for gradients in steps:
        for context in run.net.a.list_ctx()[1:]:
            run.backward({name: 0 * x for name, x in gradients.items()}, context)
        run.step(gradients)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("through", ["wrap", "states", "checkpoint"])
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("master", MASTERS)
def test_a_plain_run_goes_on(master, name, through, dtype, path):
    plain, reference = plain_run(name, dtype), plain_run(name, "float32")
    for key, value in plain.weights().items():
        reference.edit(key, value)
    train(plain, STEPS[:2])
    train(reference, STEPS)
    run = plain if through == "wrap" else plain_run(name, "float32", plain.weights())
    run.trainer = mp.wrap(run.net, run.trainer, precision=mpcore.Policy("fp16", master=master, loss_scale=None))
    if through == "states":
        plain.trainer.save_states(str(path))
        run.trainer.load_states(path)
    elif through == "checkpoint":
        plain.save(path)
        with pytest.warns(UserWarning, match="starts afresh"):
            run.load(path)
    train(run, STEPS[2:])
    assert_same_path(run.masters(), reference.weights(), START)


def test_state_that_lived_on_the_kvstore_is_kept():
    run, reference = plain_run("adam", "float32", contexts=[mx.cpu(0), mx.cpu(1)]), plain_run("adam", "float32")
    train(run, STEPS[:2])
    assert run.trainer._update_on_kvstore
    run.trainer = mp.wrap(run.net, run.trainer, precision=UNSCALED)
    train(run, STEPS[2:])
    train(reference, STEPS)
    assert_same_path(run.masters(), reference.weights(), START)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("master", MASTERS)
def test_loading_before_wrapping_is_exact(master, dtype, path, tmp_path):
    growing = mpcore.Policy("fp16", master=master, loss_scale=mpcore.LossScale(init_scale=8, growth_interval=2))
    first, second = start(START, "sgd", precision=growing, momentum=0.9), plain_run("sgd", dtype)
    train(first, STEPS[:3])
    first.save(path)
    second.load(path)
    second.trainer = mp.wrap(second.net, second.trainer, precision=growing)
    for run in (first, second):
        train(run, STEPS[3:])
    assert (tensors(second, tmp_path), second.stats) == (tensors(first, tmp_path), first.stats)


@pytest.mark.parametrize("contexts", [[mx.cpu(0)], [mx.cpu(0), mx.cpu(2)]], ids=["one", "two"])
def test_counts_and_the_schedule_come_to_other_contexts(backend, contexts, path):
    schedule = mx.lr_scheduler.FactorScheduler(1, 0.5, base_lr=0.1)
    first = backend.start(START, "adam", precision=fixed(8), contexts=[mx.cpu(1)], lr=0.1, lr_scheduler=schedule)
    second = backend.start(START, "adam", precision=fixed(8), contexts=contexts, beta1=0.5)
    train(first, STEPS[:3])
    first.save(path)
    second.load(path)
    for run in (first, second):
        train(run, STEPS[3:4])
    assert (second.trainer.optimizer.num_update, second.trainer.learning_rate) == (4, 0.0125)
    np.testing.assert_equal(second.masters(), first.masters())
    np.testing.assert_equal(second.weights(-1), first.weights())


def test_states_of_an_fp16_run_refine_fp32_weights(path):
    start({"w": [1.0001, 1.0001]}, precision=policy("copy")).trainer.save_states(path)
    run = start({"w": [1, 2]}, precision="fp32", lr=0.0)
    with pytest.warns(UserWarning, match="starts afresh"):
        run.trainer.load_states(path)
    run.step({"w": [0, 0]})
    assert run.weights()["w"].tolist() == [np.float32(1.0001), 2]


def test_the_checkpoint_has_the_rules_conventions_and_the_axes(path):
    run = start({"w": [0]}, precision=fixed(8), lr=0.5, momentum=0.9)
    run.step({"w": [1]})
    run.save(path)
    saved = mpcore.Checkpoint.read(path)
    assert (saved.slots["w"]["velocity"], saved.rule["last_lr"]) == (0.5, 0.5)
    assert saved.rule["options"]["lr_in_momentum"]

    net = gluon.nn.Sequential()
    net.add(gluon.nn.Conv2DTranspose(2, 3, in_channels=1), gluon.nn.Dense(2, in_units=1), gluon.nn.Embedding(2, 2))
    net.initialize()
    mp.save(path, net)
    weights = schema.read(container.Reader(path)).weights
    assert [weights[f"{n}.weight"].axes for n in range(3)] == [
        ("in", "out", "h", "w"),
        ("out", "in"),
        ("index", "feature"),
    ]


def test_a_users_state_keeps_its_types_and_its_growth(path):
    pair = namedtuple("Pair", "total more")

    class Odd(mx.optimizer.Optimizer):
        def create_state(self, index, weight):
            return pair(nd.zeros(1), SimpleNamespace(seen=[], calls=0))

        def update(self, index, weight, grad, state):
            state.total[:] += grad.sum()
            state.more.seen.append(grad.copy())
            state.more.calls += 1
            self.pace = getattr(self, "pace", 1.0) * 0.5
            weight -= self.pace * (state.total + state.more.seen[0]) / state.more.calls

    first, second = (Driver("generic").start(START, Odd(), precision=fixed(8)) for _ in range(2))
    train(first, STEPS[:2])
    second.load_native_state(first.native_state())
    for run in (first, second):
        train(run, STEPS[2:])
    np.testing.assert_equal(second.masters(), first.masters())


def test_a_subset_loads_under_other_names(path):
    first, second = start({"a": [1], "b": [2]}, "adam"), start({"c": [0], "d": [0]}, "adam")
    first.step({"a": [0.5], "b": [0.5]})
    first.save(path, {"array": nd.ones(2)})
    with pytest.warns(UserWarning, match="strict=False leaves out"):
        extra = mp.load(path, second.net, second.trainer, strict=False, rename={"a": "c"})
    assert second.masters() == {"c": first.masters()["a"], "d": 0}
    assert extra["array"].asnumpy().tolist() == [1, 1]


@pytest.mark.parametrize("optimizer", [LAMB2, lambda: mp.from_rule(lamb2())], ids=["class", "rule"])
def test_the_file_that_mxnet_cannot_load_continues(optimizer):
    net = gluon.nn.Sequential(prefix="net_")
    with net.name_scope():
        net.add(gluon.nn.Dense(10), gluon.nn.Dense(10))
    net.initialize()
    trainer = mp.wrap(net, gluon.Trainer(net.collect_params(), optimizer()), precision="fp32")
    trainer.load_states(DATA / "lamb2_amp.states")
    net.load_parameters(str(DATA / "lamb2_amp.params"))
    recorded, before = np.load(DATA / "lamb2_amp_next5.npz"), {k: x.asnumpy() for k, x in trainer.masters().items()}
    for step in range(5):
        for name, parameter in net._collect_params_with_prefix().items():
            parameter.grad()[:], parameter.data()._fresh_grad = recorded[f"grad/{name}"][step], True
        trainer.step(1)
    found = {name: value.asnumpy() for name, value in trainer.masters().items()}
    assert_same_path(found, {name: recorded[f"weight/{name}"] for name in found}, before)
    assert trainer.optimizer.num_update == 12


@pytest.mark.parametrize("name", ["sgd", "nag", "adam", "lamb", "rmsprop", "adagrad"])
def test_recorded_files_give_what_mxnet_reads_in_them(name):
    file = DATA / f"s_{name.replace('rmsprop', 'rmsc')}.states"
    run = start(START, name, precision=policy("copy"))
    run.trainer.load_states(file)
    states, optimizer = pickle.loads(file.read_bytes())
    master, rest = states[1][::-1] if name in ("sgd", "nag") else states[1]
    run.edit("b", master.asnumpy())
    np.testing.assert_array_equal(run.masters()["b"], master.asnumpy())
    assert repr(run.trainer._updaters[0].states[1]) == repr(rest)
    assert run.trainer.learning_rate == optimizer.learning_rate


def test_a_file_without_its_optimizer_says_what_it_lost():
    with pytest.warns(UserWarning, match="counts start from 0"):
        start(START, "adam").trainer.load_states(DATA / "s_nodump.states")


def test_masters_put_states_of_another_order_right(path):
    plain = plain_run("adam")
    train(plain, STEPS[:1])
    plain.trainer.save_states(str(path))
    run = start(dict(reversed(plain.weights().items())), "adam")
    run.trainer.load_states(path)
    run.save(path)
    np.testing.assert_allclose(mpcore.Checkpoint.read(path).slots["a"]["m"], 0.1 * STEPS[0]["a"], rtol=1e-5)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: (DATA / "s_adam.states").read_bytes()[:-40], "damaged"),
        (lambda: b"", "cut short"),
        (lambda: b"some text, not states", "found a file that starts with"),
        (lambda: (DATA / "all.params").read_bytes(), "load_parameters"),
        (lambda: pickle.dumps([1, 2]), "expected the states of a Gluon trainer"),
        (lambda: (DATA / "s_lamb.states").read_bytes(), "expected the state of 'Adam'.* 'LAMB'"),
        (
            lambda: pickle.dumps({0: (nd.ones((3, 2)),) * 2}),
            r"state 0 has the shape \(3, 2\), and 'a' has \(2, 3\)",
        ),
        (lambda: pickle.dumps(({0: nd.ones((2, 3))}, mx.optimizer.Adam())), "'a': expected a state with arrays of"),
        (lambda: pickle.dumps({2: None}), "at most 2 parameters"),
        (lambda: pickle.dumps(({}, mx.optimizer.Adam(beta1="x"))), "beta1: expected a number.* 'x'"),
        (lambda: pickle.dumps(({}, mx.optimizer.Adam(beta1=2))), "beta1: expected a number from 0"),
    ],
)
def test_refused_states_change_nothing(content, message, path, tmp_path):
    run = start(START, "adam", precision=fixed(8), lr=0.5)
    train(run, STEPS[:1])
    run.save(tmp_path / "before")
    path.write_bytes(content())
    with pytest.raises(mpcore.CheckpointError, match=message):
        run.trainer.load_states(path)
    run.save(tmp_path / "after")
    assert (tmp_path / "after").read_bytes() == (tmp_path / "before").read_bytes()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_damaged_states_load_or_raise_our_own_error(path):
    for data in mutations((DATA / "s_adam.states").read_bytes(), 600):
        path.write_bytes(data)
        with suppress(mpcore.Error):
            start(START, "adam").trainer.load_states(path)


@pytest.mark.parametrize("precision", [policy("copy"), "fp32"])
def test_parameters_saved_from_three_contexts_keep_their_bits(precision):
    weights, three = random_arrays({"a": (100,)}, 0), [mx.cpu(n) for n in range(3)]
    first, second = (start(weights, precision=precision, contexts=three) for _ in range(2))
    second.load_native_state(first.native_state())
    np.testing.assert_equal(second.masters(), first.masters())


def test_an_optimizers_collections_and_inner_schedulers_go_back(path):
    class Counting(mx.optimizer.Optimizer):
        def __init__(self, **options):
            super().__init__(**options)
            self.calls, self.recent = defaultdict(int), deque(maxlen=3)

        def update(self, index, weight, grad, state):
            self._update_count(index)
            self.calls[index] += 1
            self.recent.append(grad.sum().asscalar().item())
            weight -= self._get_lr(index) * sum(self.recent) / self.calls[index]

    class Chain(mx.lr_scheduler.LRScheduler):
        def __init__(self):
            self.stages = [mx.lr_scheduler.FactorScheduler(1, 0.5)]
            self.stages[0].parent = self

        def __call__(self, count):
            return self.stages[0](count)

    run, ends = Driver("generic").start(START, Counting(lr_scheduler=Chain()), precision=fixed(8)), []
    train(run, STEPS[:2])
    run.save(path)
    for _ in range(2):
        train(run, STEPS[2:])
        ends.append(run.masters())
        run.load(path)
    np.testing.assert_equal(*ends)


@pytest.mark.parametrize("sizes", [(2, 3), (2, 2)], ids=["distinct", "equal"])
def test_states_without_masters_go_by_shape_when_the_order_has_changed(sizes, path):
    others = {name: np.full(size, k + 1.0) for k, (name, size) in enumerate(zip("cd", sizes, strict=True))}
    plain = plain_run("adam", weights=START | others)
    for parameter in (plain.net.c, plain.net.d):
        parameter.cast("float32")
    plain.step(STEPS[0] | others)
    plain.trainer.save_states(str(path))
    run = start({name: plain.weights()[name] for name in "badc"}, "adam")
    if sizes == (2, 2):
        with pytest.warns(UserWarning, match="tells apart the states of 'd', 'c'"):
            run.trainer.load_states(path)
    else:
        run.trainer.load_states(path)
        run.save(path)
        np.testing.assert_allclose(mpcore.Checkpoint.read(path).slots["d"]["m"], 0.2, rtol=1e-5)


class LAMB(mx.optimizer.Optimizer):
    """A user's class with the name of one of MXNet's, and one array that has another shape than its weight."""

    def create_state(self, index, weight):
        return nd.zeros(weight.shape[0])

    def update(self, index, weight, grad, state):
        state += grad.square().sum(axis=1)
        weight -= 0.1 * grad / state.sqrt().reshape(-1, 1)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_users_states_are_told_from_masters_before_the_weights_are_loaded(dtype, path):
    (net := Weights(START)).cast(dtype)
    plain = Run(net, trainer_for(net, LAMB(multi_precision=True)))
    train(plain, STEPS[:2])
    plain.trainer.save_states(str(path))
    run = Driver("generic").start(random_arrays(SHAPES, 9), LAMB(), precision="fp32")
    run.trainer.load_states(path)
    for name, values in plain.weights().items():
        getattr(run.net, name).set_data(nd.array(values))
    for each in (plain, run):
        train(each, [{name: np.ones(shape) for name, shape in SHAPES.items()}])
    np.testing.assert_equal({name: x.astype(dtype) for name, x in run.weights().items()}, plain.weights())


def test_a_state_that_only_code_could_rebuild_is_refused(path):
    class Noting(mx.optimizer.Optimizer):
        def create_state(self, index, weight):
            return np.zeros(2)

    path.write_bytes(pickle.dumps({0: np.ones(2)}))
    with pytest.raises(mpcore.CheckpointError, match=r"expected arrays and plain values.* found <numpy"):
        Driver("generic").start(START, Noting()).trainer.load_states(path)


def test_a_tiny_file_cannot_give_a_deferred_parameter_a_huge_state(path):
    net = gluon.nn.Dense(2, use_bias=False)
    net.initialize()
    trainer = mp.wrap(net, trainer_for(net, "adagrad"), precision="fp16")
    path.write_bytes(pickle.dumps({0: nd.sparse.zeros("row_sparse", (2, 2**24))}))
    with pytest.raises(mpcore.CheckpointError, match="far more than a file of its size"):
        trainer.load_states(path)


def test_load_states_says_whose_options_rename_and_strict_are(path):
    start({"a": [1]}).trainer.save_states(path)
    run = start({"b": [0]})
    with pytest.raises(mpcore.CheckpointError, match=r"rename=.* options of mpcore\.mxnet\.load"):
        run.trainer.load_states(path)
    mp.load(path, run.net, run.trainer, rename={"a": "b"})
    assert run.masters()["b"] == 1


@pytest.mark.parametrize("master", MASTERS)
def test_a_run_saved_before_its_first_step_loads(master, path):
    def begin():
        return Driver("generic").start(START, "lars", precision=fixed(8), lr=None, lr_scheduler=lambda n: n**-0.5)

    first, second, plain = begin(), begin(), plain_run("adam")
    first.save(path)
    train(second, STEPS[:1])
    second.load(path)
    np.testing.assert_equal(second.masters(), START)

    start(START, "adam", precision=fixed(8)).save(path)
    plain.load(path)
    plain.trainer = mp.wrap(plain.net, plain.trainer, precision=policy(master))
    np.testing.assert_equal(plain.masters(), START)


def test_states_are_saved_beside_a_layer_that_never_ran(path):
    net = Weights({"w": [1.0001]})
    trainer = mp.wrap(net, trainer_for(net), precision="fp16")
    net.unused = gluon.nn.Dense(2)
    trainer.save_states(path)
    assert mpcore.Checkpoint.read(path).weights["w"] == np.float32(1.0001)


def test_the_norm_does_not_depend_on_the_trainers_order():
    gradients = {"a": [1], "b": [1.05e-8], "c": [1.05e-8], "d": [1.05e-8], "e": [1.05e-8]}
    runs = [start({name: [0] for name in order}, precision="fp32") for order in ("abcde", "edcba")]
    for run in runs:
        run.step(gradients)
    assert runs[0].stats.grad_norm == runs[1].stats.grad_norm > 1


@pytest.mark.parametrize("master", MASTERS)
@pytest.mark.parametrize("narrow", [lambda net: net.cast("float16"), lambda net: mp.cast(net, "fp16")])
def test_weights_loaded_into_an_fp16_net_keep_every_bit_for_a_later_wrap(narrow, master, path):
    start({"w": [1.0001]}).save(path)
    narrow(net := Weights({"w": [5]}))
    mp.load(path, net)
    assert net.w.data().dtype is np.float16
    assert mp.wrap(net, trainer_for(net), precision=policy(master)).masters()["w"].asscalar() == np.float32(1.0001)


class Tally:
    def __init__(self):
        self.count = 0

    def __call__(self, *_):
        self.count += 1
        return 1 / self.count


class Holding(mx.optimizer.Optimizer):
    """Descent at the rate that `rate` makes of what it holds."""

    def __init__(self, held, rate=call, **options):
        super().__init__(**options)
        self.held, self.rate = held, rate

    def update(self, index, weight, grad, state):
        self._update_count(index)
        weight -= self.rate(self.held) * self._get_lr(index) * grad


class Deferring(mx.lr_scheduler.LRScheduler):
    def __init__(self):
        super().__init__()
        self.tally = Tally()

    def __call__(self, count):
        return self.tally() if count > self.tally.count else 1 / self.tally.count


def adam_rate(adam):
    adam._update_count(0)
    return 1 / adam._index_update_count[0]


HOLDERS = {
    "object": lambda: Holding(Tally()),
    "method": lambda: Holding(Tally().__call__),
    "nested": lambda: Holding({"n": 1, "in": [2, SimpleNamespace(last=Tally())]}, lambda held: held["in"][1].last()),
    "set": lambda: Holding(set(), lambda held: held.add(len(held)) or 1 / len(held)),
    "RandomState": lambda: Holding(np.random.RandomState(0), lambda held: held.rand()),
    "Generator": lambda: Holding(np.random.default_rng(0), lambda held: held.random()),
    "Random": lambda: Holding(random.Random(0), lambda held: held.random()),
    "optimizer": lambda: Holding(mx.optimizer.Adam(), adam_rate),
    "scheduler": lambda: Holding(1, float, lr_scheduler=Deferring()),
}


@pytest.mark.parametrize("kind", HOLDERS)
def test_objects_inside_an_optimizer_resume(kind):
    first, second = (Driver("generic").start(START, HOLDERS[kind](), precision=fixed(8)) for _ in range(2))
    train(first, STEPS[:2])
    second.load_native_state(first.native_state())
    for run in (first, second):
        train(run, STEPS[2:])
    np.testing.assert_equal(second.masters(), first.masters())


@pytest.mark.parametrize(
    "make",
    [lambda: Holding(itertools.count(1), next), lambda: Holding({}, lambda held: held.setdefault(0, Tally())())],
    ids=["opaque", "made in a step"],
)
def test_an_object_that_could_not_resume_is_refused_by_the_save(make, path):
    run = Driver("generic").start(START, make(), precision=fixed(8))
    train(run, STEPS[:1])
    with pytest.raises(mpcore.CheckpointError, match=r"Holding\.held is a .*__getstate__"):
        run.trainer.save_states(path)
    assert not path.exists()


def test_objects_in_mxnets_own_file_resume_or_are_refused(path):
    net = Weights(START)
    plain = Run(net, trainer_for(net, Holding(Tally(), lr_scheduler=Deferring())))
    train(plain, STEPS[:2])
    plain.trainer.save_states(str(path))
    run = Driver("generic").start(plain.weights(), Holding(Tally(), lr_scheduler=Deferring()), precision="fp32")
    run.trainer.load_states(path)
    for each in (plain, run):
        train(each, STEPS[2:])
    np.testing.assert_equal(run.weights(), plain.weights())

    plain.trainer.optimizer.held.count = np.ones(2)
    plain.trainer.save_states(str(path))
    with pytest.raises(mpcore.CheckpointError, match="only running the pickle could rebuild"):
        run.trainer.load_states(path)


def test_a_users_scheduler_is_not_dropped_by_a_load(path):
    start(START, lr_scheduler=Deferring()).save(path)
    run = start(START, lr=0.5)
    with pytest.raises(mpcore.CheckpointError, match=r"scheduler 'Deferring'.*strict=False"):
        run.load(path)
    with pytest.warns(UserWarning, match="goes on with None"):
        mp.load(path, run.net, run.trainer, strict=False)


def test_an_attribute_by_position_does_not_go_to_other_parameters(path):
    Driver("generic").start(START, Holding({0: 0.5})).save(path)
    with pytest.raises(mpcore.CheckpointError, match="in that order: 'a', 'b'"):
        Driver("generic").start(dict(reversed(START.items())), Holding({})).load(path)
