"""The arithmetic of apex's optimizers. `count` is the group's step, which all of its parameters share."""

from functools import partial

from mpcore.rules import norm, rule, sqrt, where
from mpcore.rules._builtin import decay
from mpcore.rules._rule import Definition
from mpcore.rules._symbols import Value


@rule(slots=("exp_avg", "exp_avg_sq"))
def fused_adam(
    w: Value, g: Value, m: Value, v: Value, *,
    lr: Value, beta1: Value, beta2: Value, eps: Value, weight_decay: Value, count: Value,
    bias_correction: bool, adam_w_mode: bool,
) -> tuple[Value, ...]:  # fmt: skip
    update, m, v = _adam(w, g, m, v, 1 - beta1, beta1, beta2, eps, weight_decay, count, bias_correction, adam_w_mode)
    return w - lr * update, m, v


@rule(slots=("exp_avg", "exp_avg_sq"))
def fused_lamb(
    w: Value, g: Value, m: Value, v: Value, *,
    lr: Value, beta1: Value, beta2: Value, eps: Value, weight_decay: Value, count: Value,
    bias_correction: bool, adam_w_mode: bool, grad_averaging: bool, use_nvlamb: bool,
) -> tuple[Value, ...]:  # fmt: skip
    """The gradients come clipped by their global norm."""
    share = 1 - beta1 if grad_averaging else 1
    update, m, v = _adam(w, g, m, v, share, beta1, beta2, eps, weight_decay, count, bias_correction, adam_w_mode)
    size, length = norm(w), norm(update)
    trust = where((size > 0) & (length > 0), size / length, 1)
    return w - lr * (trust if use_nvlamb else where(weight_decay == 0, 1, trust)) * update, m, v


@rule(slots=("momentum_buffer",))
def fused_sgd(
    w: Value, g: Value, velocity: Value, *, step: Value,
    lr: Value, momentum: "Value | None", dampening: Value, weight_decay: Value,
    nesterov: bool, wd_after_momentum: bool,
) -> tuple[Value, ...]:  # fmt: skip
    if not wd_after_momentum:
        g = g + decay(w, weight_decay)
    if momentum is not None:
        velocity = momentum * velocity + where(step == 1, 1, 1 - dampening) * g
        g = g + momentum * velocity if nesterov else velocity
    return w - lr * (g + decay(w, weight_decay) if wd_after_momentum else g), velocity


@rule(slots=("sum",))
def fused_adagrad(
    w: Value, g: Value, total: Value, *, lr: Value, eps: Value, weight_decay: Value, adagrad_w_mode: bool
) -> tuple[Value, ...]:
    if not adagrad_w_mode:
        g = g + decay(w, weight_decay)
    total = total + g * g
    update = g / (sqrt(total) + eps)
    return w - lr * (update + decay(w, weight_decay) if adagrad_w_mode else update), total


@partial(Definition, slots={"exp_avg": 0.0}, carried=("grad_norm",))
def fused_novograd(
    w: Value, g: Value, m: Value, *, step: Value,
    lr: Value, beta1: Value, beta2: Value, eps: Value, weight_decay: Value, count: Value,
    bias_correction: bool, grad_averaging: bool, init_zero: bool, reg_inside_moment: bool,
    grad_norm: Value, peak: "Value | None",
) -> tuple[Value, ...]:  # fmt: skip
    """Each tensor carries a running `grad_norm`. It is of L2 norms, unless its largest element is given as `peak`."""
    now = norm(g) if peak is None else peak
    before = grad_norm if init_zero else where(step == 1, now, grad_norm)
    size = sqrt(beta2 * before**2 + (1 - beta2) * now**2) if peak is None else beta2 * before + (1 - beta2) * now
    first, second = (1 - beta1**count, sqrt(1 - beta2**count)) if bias_correction else (1, 1)
    divisor, share = size / second + eps, 1 - beta1 if grad_averaging else 1
    if reg_inside_moment:
        m = beta1 * m + share * (g / divisor + decay(w, weight_decay))
        return w - lr * (m / first), m, size
    m = beta1 * m + share * g
    return w - lr * (m / first / divisor + decay(w, weight_decay)), m, size


def _adam(
    w: Value, g: Value, m: Value, v: Value, share: Value, beta1: Value, beta2: Value, eps: Value,
    weight_decay: Value, count: Value, bias_correction: bool, adam_w_mode: bool,
) -> tuple[Value, ...]:  # fmt: skip
    if not adam_w_mode:
        g = g + decay(w, weight_decay)
    m, v = beta1 * m + share * g, beta2 * v + (1 - beta2) * g * g
    m_hat, v_hat = (m * (1 / (1 - beta1**count)), v * (1 / (1 - beta2**count))) if bias_correction else (m, v)
    update = m_hat / (sqrt(v_hat) + eps)
    return update + decay(w, weight_decay) if adam_w_mode else update, m, v
