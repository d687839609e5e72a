"""LAMB2, a user's own variant of LAMB, as one rule. It runs fused in PyTorch, JAX and MXNet.

mpcore.mxnet.from_rule(lamb2(lr=0.01, bias_correction=True))
"""

from typing import Any

from mpcore import rules


@rules.rule(slots=("m", "v"))
def lamb2(
    w: Any, g: Any, m: Any, v: Any, *, step: Any,
    lr: Any = 1e-3, beta1: Any = 0.9, beta2: Any = 0.999, eps: Any = 1e-6, weight_decay: Any = 0.0,
    lower_bound: Any = 1e-3, upper_bound: Any = 10.0, clip_gradient: Any = None,
    bias_correction: bool = False, eps_after_sqrt: bool = False, use_bound: bool = False, use_proj: bool = False,
    force_wd: bool = False, scale_norm: bool = False, l1_norm: bool = False,
) -> tuple[Any, ...]:  # fmt: skip
    if scale_norm:
        g = g / rules.where(g == 0, 1, rules.norm(g, ord=1 if l1_norm else 2))  # A zero gradient stays zero.
    if clip_gradient is not None:
        g = rules.clip(g, -clip_gradient, clip_gradient)
    m, v = beta1 * m + (1 - beta1) * g, beta2 * v + (1 - beta2) * g * g

    m_hat, v_hat = (m / (1 - beta1**step), v / (1 - beta2**step)) if bias_correction else (m, v)
    u = m_hat / (rules.sqrt(v_hat + eps) if bias_correction and not eps_after_sqrt else rules.sqrt(v_hat) + eps)
    if not (bias_correction and use_proj and not force_wd):
        u = u + weight_decay * w

    size = rules.clip(rules.norm(w), lower_bound, upper_bound) if use_bound or not bias_correction else rules.norm(w)
    ratio = size / rules.norm(u)
    return w - lr * rules.where((ratio > 0) & (ratio * 0 == 0), ratio, 1) * u, m, v  # 1 for 0, infinity and NaN.
