"""Why a pass in 16 bits is no faster than it is."""

from collections import Counter
from collections.abc import Iterator

import torch

from mpcore._errors import listing, show
from mpcore.torch._audit.device import lacks_units, name_of, tensor_core_share
from mpcore.torch._audit.operations import Operations
from mpcore.torch._audit.products import Product, share_of

# A cause is named once it touches this share of the arithmetic, or of the bytes written.
_OF_ARITHMETIC, _OF_BYTES = 0.05, 0.25
_FEW_ROWS = 32
_LITTLE_WORK = 1e6  # Arithmetic for each operation, which a CPU does in about the time that Python takes to start it.
_IDLE = 0.4  # The share of a pass for which a GPU may wait.


def reasons(
    device: torch.device,
    precision: str,
    operations: Operations,
    python_seconds: float,
    kernels: dict[str, float],
    fp32_kernels: dict[str, float],
) -> dict[str, str]:
    """A sentence for each cause that applies.

    A GPU waits for Python if its kernels take less time than Python takes to start them. The whole pass's time
    would not tell: it also grows while other processes have the GPU.
    """
    causes = {
        "hardware": _hardware(device, precision),
        "fp32": _left_in_fp32(operations),
        "sizes": _sizes(operations.products),
        "batch": _batch(operations, sum(kernels.values()) / python_seconds if kernels else None),
        "tf32": _tf32(fp32_kernels),
    }
    return {cause: text for cause, sentences in causes.items() if (text := " ".join(sentences))}


def _hardware(device: torch.device, precision: str) -> Iterator[str]:
    if lacks_units(device, precision):
        units = "units" if device.type == "cpu" else "tensor cores"
        yield f"The hardware ({name_of(device)}) has no {precision} {units}, so {precision} can only save memory here."


def _left_in_fp32(operations: Operations) -> Iterator[str]:
    wide = [product for product in operations.products if not product.half]
    if (share := share_of(wide, operations.products)) >= _OF_ARITHMETIC:
        yield f"{share:.0%} of the matrix arithmetic stayed in fp32 or wider, in {listing(_layers(wide), 3)}."
    if (share := operations.written_wide.total() / max(operations.written, 1)) >= _OF_BYTES:
        names = ", ".join(name for name, _ in operations.written_wide.most_common(4))
        yield f"Conversions and operations that stayed in fp32 write {share:.0%} of the bytes: {names}."


def _sizes(products: list[Product]) -> Iterator[str]:
    odd = [product for product in products if any(size % 8 for size in product.sizes)]
    if (share := share_of(odd, products)) >= _OF_ARITHMETIC:
        sizes = {product.layer: " x ".join(map(str, product.sizes)) for product in sorted(odd, key=lambda p: p.flops)}
        where = ", ".join(f"{show(layer)} ({sizes[layer]})" for layer in _layers(odd)[:3])
        yield (
            f"{share:.0%} of the matrix arithmetic has sizes that are not multiples of 8, which a GPU's tensor cores "
            f"handle badly: {where}. Pad those features, channels or lengths."
        )


def _batch(operations: Operations, busy: float | None) -> Iterator[str]:
    products = operations.products
    if busy is not None and 1 - busy > _IDLE:
        cause = f"the GPU waits for Python during {1 - busy:.0%} of the pass"
    elif share_of([product for product in products if product.rows < _FEW_ROWS], products) > 0.5:
        cause = f"most of the arithmetic is in products of fewer than {_FEW_ROWS} rows"
    elif products and sum(product.flops for product in products) < _LITTLE_WORK * operations.count:
        cause = "starting an operation costs about as much as its arithmetic"
    else:
        return
    yield f"The batch is too small: {cause}. Try a larger one."


def _tf32(fp32_kernels: dict[str, float]) -> Iterator[str]:
    if (share := tensor_core_share(fp32_kernels) or 0) >= 0.25:
        yield f"Through TF32, the fp32 pass already spends {share:.0%} of its kernel time on tensor cores."


def _layers(products: list[Product]) -> list[str]:
    """Their layers, the busiest first."""
    flops = Counter[str]()
    for product in products:
        flops[product.layer] += product.flops
    return [layer for layer, _ in flops.most_common()]
