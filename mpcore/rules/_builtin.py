"""The built-in rules. By default they follow PyTorch, or Optax for those that PyTorch lacks."""

import inspect
import numbers
from collections.abc import Callable, Mapping
from typing import Any

from mpcore import _checks
from mpcore.rules._rule import Definition, Function
from mpcore.rules._symbols import Value, abs, clip, maximum, norm, sign, sqrt, where

# An option means the same in each rule that has it.
_OPTIONS = {
    "lr": "The learning rate.",
    "lr_decay": "The learning rate is divided by 1 + lr_decay * (step - 1).",
    "weight_decay": "The factor of the weight decay.",
    "decoupled_decay": "Whether the decay is added to the step, and not to the gradient.",
    "decay_after_step": "Whether the velocity that is kept holds the decay of the new weight.",
    "maximize": "Whether to go up the gradient.",
    "momentum": "The share of the velocity that is kept at each step.",
    "momentum_decay": "How fast the momentum warms up. None keeps it constant.",
    "product": "The product of the momenta before the first step.",
    "dampening": "The share of the gradient that is left out of the velocity.",
    "nesterov": "Whether the momentum is Nesterov's.",
    "lr_in_momentum": "Whether the velocity sums steps that already hold the learning rate.",
    "beta1": "The decay of the average of the gradients.",
    "beta2": "The decay of the second average, which in most rules is of the gradients' squares.",
    "beta3": "The decay of the slow momentum.",
    "alpha": "The weight of the slow momentum.",
    "bias_correction": "Whether the averages are corrected for their start at zero.",
    "amsgrad": "Whether to divide by the largest second moment so far.",
    "centered": "Whether to divide by the gradients' variance, and not by their mean square.",
    "initial_sum": "The sum of squares before the first step.",
    "eps": "Keeps the denominator from zero.",
    "eps_in_sqrt": "Whether the denominator is sqrt(v + eps), and not sqrt(v) + eps.",
    "eps_before_correction": "Whether eps is added to the root of the uncorrected v.",
    "trust_coefficient": "The factor of the trust ratio.",
    "min_norm": "The least weight norm that the trust ratio uses, or None.",
    "max_norm": "The largest, or None.",
}


class _Builtin(Definition):
    """A definition that knows the meaning and the range of its options, and that `momentum=0` needs no slot."""

    def __init__(self, function: Function, slots: Mapping[str, float | str], carried: tuple[str, ...]) -> None:
        super().__init__(function, slots, carried)
        lines = (f"    {key}: {_OPTIONS[key]}" for key in self.defaults)
        self.__doc__ = "\n".join([inspect.getdoc(function) or "", "", "Args:", *lines])

    def checked(self, key: str, value: Any) -> Any:
        value, default = super().checked(key, value), self.defaults[key]
        if isinstance(default, bool):
            return _checks.flag(key, value)
        if (value is None and (default is None or key == "momentum_decay")) or not isinstance(
            value, numbers.Real | str | None
        ):
            return value
        if key.startswith("beta"):
            return _checks.real(key, value, "a number from 0 to below 1", lambda x: 0 <= x < 1)
        return _checks.real(key, value, "a number that is not negative", lambda x: x >= 0)

    def static(self, key: str, value: Any) -> Any:
        if key == "momentum" and isinstance(value, int | float) and value == 0:
            return None
        return bool(value) if isinstance(self.defaults[key], bool) else super().static(key, value)


def _builtin(*carried: str, **slots: float | str) -> Callable[[Function], Definition]:
    """Each slot starts from a number, or from the option of the given name. `carried` options are returned last."""
    return lambda function: _Builtin(function, slots, carried)


@_builtin(velocity=0)
def sgd(
    w: Value, g: Value, velocity: Value, *, step: Value,
    lr: Value = 1e-3, momentum: "Value | None" = 0.0, dampening: Value = 0.0, weight_decay: Value = 0.0,
    nesterov: bool = False, lr_in_momentum: bool = False, decay_after_step: bool = False, maximize: bool = False,
) -> tuple[Value, ...]:  # fmt: skip
    """Stochastic gradient descent. With `lr_in_momentum` the velocity sums `lr * g`, as MXNet's does.

    With `decay_after_step` the velocity that is kept holds the decay of the new weight, as in MXNet's NAG.
    """
    g = (-g if maximize else g) + decay(w, weight_decay)
    if momentum is None:
        return w - lr * g, velocity
    if lr_in_momentum:
        g, weight_decay, lr = lr * g, lr * weight_decay, 1
    share = where(step == 1, 1, 1 - dampening)
    velocity = momentum * velocity + share * g
    change = lr * (g + momentum * velocity if nesterov else velocity)
    return w - change, velocity - share * weight_decay * change if decay_after_step else velocity


@_builtin(m=0, v=0, v_max=0)
def adam(
    w: Value, g: Value, m: Value, v: Value, v_max: Value, *, step: Value,
    lr: Value = 1e-3, beta1: Value = 0.9, beta2: Value = 0.999, eps: Value = 1e-8, weight_decay: Value = 0.0,
    amsgrad: bool = False, eps_before_correction: bool = False, maximize: bool = False,
) -> tuple[Value, ...]:  # fmt: skip
    """Adam, with weight decay added to the gradient. `eps_before_correction` is MXNet's place for `eps`."""
    g = (-g if maximize else g) + decay(w, weight_decay)
    change, *slots = _adam_change(g, m, v, v_max, step, lr, beta1, beta2, eps, amsgrad, eps_before_correction)
    return w - change, *slots


@_builtin(m=0, v=0, v_max=0)
def adamw(
    w: Value, g: Value, m: Value, v: Value, v_max: Value, *, step: Value,
    lr: Value = 1e-3, beta1: Value = 0.9, beta2: Value = 0.999, eps: Value = 1e-8, weight_decay: Value = 1e-2,
    amsgrad: bool = False, eps_before_correction: bool = False, maximize: bool = False,
) -> tuple[Value, ...]:  # fmt: skip
    """Adam with decoupled weight decay."""
    g = -g if maximize else g
    change, *slots = _adam_change(g, m, v, v_max, step, lr, beta1, beta2, eps, amsgrad, eps_before_correction)
    return w * (1 - lr * weight_decay) - change, *slots


@_builtin(m=0, v=0)
def radam(
    w: Value, g: Value, m: Value, v: Value, *, step: Value,
    lr: Value = 1e-3, beta1: Value = 0.9, beta2: Value = 0.999, eps: Value = 1e-8, weight_decay: Value = 0.0,
    decoupled_decay: bool = False, eps_before_correction: bool = True, maximize: bool = False,
) -> tuple[Value, ...]:  # fmt: skip
    """Rectified Adam, which is SGD with momentum until `v` has seen enough. Optax has `eps_before_correction` off."""
    w, g = _decayed(w, -g if maximize else g, lr, weight_decay, decoupled_decay)
    change, m, v, _ = _adam_change(g, m, v, v, step, lr, beta1, beta2, eps, False, eps_before_correction)
    longest = 2 / (1 - beta2) - 1
    length = longest - 2 * step * beta2**step / (1 - beta2**step)
    trust = sqrt(abs((length - 4) * (length - 2) * longest / ((longest - 4) * (longest - 2) * length)))
    return w - where(length > 5, trust * change, lr / (1 - beta1**step) * m), m, v


@_builtin("product", m=0, v=0)
def nadam(
    w: Value, g: Value, m: Value, v: Value, *, step: Value,
    lr: Value = 2e-3, beta1: Value = 0.9, beta2: Value = 0.999, eps: Value = 1e-8, weight_decay: Value = 0.0,
    momentum_decay: "Value | None" = 4e-3, product: Value = 1.0, decoupled_decay: bool = False, maximize: bool = False,
) -> tuple[Value, ...]:  # fmt: skip
    """Adam with Nesterov's momentum, which warms up. With `momentum_decay=None` it is constant, as in Optax.

    `product` is that of the momenta before the first step. Each tensor then keeps its own.
    """
    w, g = _decayed(w, -g if maximize else g, lr, weight_decay, decoupled_decay)
    m, v = _average(m, g, beta1), beta2 * v + (1 - beta2) * g * g
    if momentum_decay is None:
        now, following, so_far = beta1, beta1, beta1**step
    else:
        now, following = (beta1 * (1 - 0.5 * 0.96 ** (x * momentum_decay)) for x in (step, step + 1))
        so_far = product = product * now
    blend = (1 - now) / (1 - so_far) * g + following / (1 - so_far * following) * m
    correction = sqrt(1 - beta2**step)
    return w - lr * correction * (blend / (sqrt(v) + eps * correction)), m, v, product


@_builtin(m=0, v=0)
def adamax(
    w: Value, g: Value, m: Value, v: Value, *, step: Value,
    lr: Value = 2e-3, beta1: Value = 0.9, beta2: Value = 0.999, eps: Value = 1e-8, weight_decay: Value = 0.0,
    decoupled_decay: bool = False, maximize: bool = False,
) -> tuple[Value, ...]:  # fmt: skip
    """Adam whose `v` is a fading maximum of the gradient's size. With `decoupled_decay` it is Optax's `adamaxw`."""
    w, g = _decayed(w, -g if maximize else g, lr, weight_decay, decoupled_decay)
    m, v = _average(m, g, beta1), maximum(beta2 * v, abs(g) + eps)
    # MXNet's has no `eps`, so an element that has had no gradient yet would become NaN.
    return w - lr / (1 - beta1**step) * where(v == 0, 0, m / v), m, v


@_builtin(m=0, v=0, m_slow=0)
def ademamix(
    w: Value, g: Value, m: Value, v: Value, m_slow: Value, *, step: Value,
    lr: Value = 1e-3, beta1: Value = 0.9, beta2: Value = 0.999, beta3: Value = 0.9999, alpha: Value = 5.0,
    eps: Value = 1e-8, weight_decay: Value = 0.0,
) -> tuple[Value, ...]:  # fmt: skip
    """AdamW with `alpha` times a second, slow momentum. To warm up, schedule `alpha` and `beta3`."""
    m, v, m_slow = _average(m, g, beta1), beta2 * v + (1 - beta2) * g * g, _average(m_slow, g, beta3)
    correction = sqrt(1 - beta2**step)
    change = lr * correction * ((1 / (1 - beta1**step) * m + alpha * m_slow) / (sqrt(v) + eps * correction))
    return w * (1 - lr * weight_decay) - change, m, v, m_slow


@_builtin(m=0, v=0)
def lamb(
    w: Value, g: Value, m: Value, v: Value, *, step: Value,
    lr: Value = 1e-3, beta1: Value = 0.9, beta2: Value = 0.999, eps: Value = 1e-6, weight_decay: Value = 0.0,
    bias_correction: bool = True, min_norm: "Value | None" = None, max_norm: "Value | None" = None,
) -> tuple[Value, ...]:  # fmt: skip
    """LAMB. The weight's norm in the trust ratio is held from `min_norm` to `max_norm`."""
    m, v = _average(m, g, beta1), _average(v, g * g, beta2)
    m_hat, v_hat = (m * (1 / (1 - beta1**step)), v * (1 / (1 - beta2**step))) if bias_correction else (m, v)
    direction = m_hat / (sqrt(v_hat) + eps) + decay(w, weight_decay)
    size, length = clip(norm(w), min_norm, max_norm), norm(direction)
    return w - lr * where((size > 0) & (length > 0), size / length, 1) * direction, m, v


@_builtin(velocity=0)
def lars(
    w: Value, g: Value, velocity: Value, *,
    lr: Value = 1e-3, momentum: "Value | None" = 0.9, eps: Value = 0.0, weight_decay: Value = 0.0,
    trust_coefficient: Value = 1e-3, nesterov: bool = False,
) -> tuple[Value, ...]:  # fmt: skip
    """LARS. Its velocity holds the learning rate."""
    g = g + decay(w, weight_decay)
    size, length = norm(w), norm(g)
    change = lr * where((size > 0) & (length > 0), trust_coefficient * size / (length + eps), 1) * g
    if momentum is None:
        return w - change, velocity
    velocity = momentum * velocity + change
    return w - (change + momentum * velocity if nesterov else velocity), velocity


@_builtin(m=0)
def lion(
    w: Value, g: Value, m: Value, *,
    lr: Value = 1e-4, beta1: Value = 0.9, beta2: Value = 0.99, weight_decay: Value = 0.0,
) -> tuple[Value, ...]:  # fmt: skip
    """Lion, with decoupled weight decay."""
    return w - lr * (sign(_average(m, g, beta1)) + decay(w, weight_decay)), _average(m, g, beta2)


@_builtin(v=0, m=0, velocity=0)
def rmsprop(
    w: Value, g: Value, v: Value, m: Value, velocity: Value, *,
    lr: Value = 1e-2, beta2: Value = 0.99, eps: Value = 1e-8, momentum: "Value | None" = 0.0,
    weight_decay: Value = 0.0, centered: bool = False, eps_in_sqrt: bool = False,
    lr_in_momentum: bool = False, maximize: bool = False,
) -> tuple[Value, ...]:  # fmt: skip
    """RMSprop, whose decay is `beta2`. Optax and MXNet have `eps_in_sqrt` and `lr_in_momentum` on."""
    g = (-g if maximize else g) + decay(w, weight_decay)
    v = variance = _average(v, g * g, beta2)
    if centered:
        m = _average(m, g, beta2)
        variance = maximum(v - m * m, 0)  # Rounding takes it below 0 when the gradient is steady.
    direction = g / _root(variance, eps, eps_in_sqrt)
    if momentum is None:
        return w - lr * direction, v, m, velocity
    if lr_in_momentum:
        direction, lr = lr * direction, 1
    velocity = momentum * velocity + direction
    return w - lr * velocity, v, m, velocity


@_builtin(sum_squares="initial_sum")
def adagrad(
    w: Value, g: Value, sum_squares: Value, *, step: Value,
    lr: Value = 1e-2, lr_decay: Value = 0.0, eps: Value = 1e-10, weight_decay: Value = 0.0,
    initial_sum: Value = 0.0, eps_in_sqrt: bool = False, decoupled_decay: bool = False, maximize: bool = False,
) -> tuple[Value, ...]:  # fmt: skip
    """Adagrad. Optax and MXNet have `eps_in_sqrt` on, and MXNet has `decoupled_decay` too."""
    g = -g if maximize else g
    if not decoupled_decay:
        g = g + decay(w, weight_decay)
    sum_squares = sum_squares + g * g
    direction = g / _root(sum_squares, eps, eps_in_sqrt)
    if decoupled_decay:
        direction = direction + decay(w, weight_decay)
    return w - lr / (1 + (step - 1) * lr_decay) * direction, sum_squares


@_builtin(v=0, v_change=0)
def adadelta(
    w: Value, g: Value, v: Value, v_change: Value, *,
    lr: Value = 1.0, beta2: Value = 0.9, eps: Value = 1e-6, weight_decay: Value = 0.0,
    decoupled_decay: bool = False, maximize: bool = False,
) -> tuple[Value, ...]:  # fmt: skip
    """Adadelta, whose decay `rho` is `beta2`. MXNet has `decoupled_decay` on, and no learning rate."""
    g = -g if maximize else g
    if not decoupled_decay:
        g = g + decay(w, weight_decay)
    v = beta2 * v + (1 - beta2) * g * g
    change = sqrt(v_change + eps) / sqrt(v + eps) * g
    direction = change + decay(w, weight_decay) if decoupled_decay else change
    return w - lr * direction, v, beta2 * v_change + (1 - beta2) * change * change


def decay(w: Value, weight_decay: Value) -> Value:
    return where(weight_decay == 0, 0, weight_decay * w)  # Not 0 * w, which is NaN for a bias that masks with -inf.


def _decayed(w: Value, g: Value, lr: Value, weight_decay: Value, decoupled: bool) -> tuple[Value, Value]:
    return (w * (1 - lr * weight_decay), g) if decoupled else (w, g + decay(w, weight_decay))


def _average(old: Value, new: Value, beta: Value) -> Value:
    return beta * old + (1 - beta) * new


def _root(x: Value, eps: Value, eps_in_sqrt: bool) -> Value:
    return sqrt(x + eps) if eps_in_sqrt else sqrt(x) + eps


def _adam_change(
    g: Value, m: Value, v: Value, v_max: Value, step: Value,
    lr: Value, beta1: Value, beta2: Value, eps: Value, amsgrad: bool, eps_before_correction: bool,
) -> tuple[Value, ...]:  # fmt: skip
    # (1 - beta2) * g comes first so that a huge gradient's square does not overflow on the way.
    m, v = _average(m, g, beta1), beta2 * v + (1 - beta2) * g * g
    if amsgrad:
        v_max = maximum(v_max, v)
    # Both bias corrections are folded into scalars, which leaves one root and one division an element.
    correction = sqrt(1 - beta2**step)
    denominator = sqrt(v_max if amsgrad else v) + (eps if eps_before_correction else eps * correction)
    return lr * correction / (1 - beta1**step) * (m / denominator), m, v, v_max
