"""The guarantees, and the faults that users of other tools reported, checked on every adapter and path.

A test gets a driver as `backend`. It speaks NumPy, and has:

    backend.path                    what `stats.path` starts with
    backend.precisions              the 16-bit precisions of the framework
    backend.raises_on_stall         False where a step cannot raise
    backend.has_empty_parameters    False where the framework has none; True if left out
    backend.start(weights, optimizer="sgd", *, precision="fp16", clip_norm=None, **options)
                                    a run over the named `weights`, kept in that order. `optimizer` is a rule, or
                                    the name of one, for the framework's own optimizer with that rule's `options`.

and a run has:

    run.step(*micro_batches)        each a dict of true gradients by name, which the driver scales
    run.stats, run.masters(), run.weights()
    run.edit(name, values)          changes a weight behind the optimizer's back
    run.save(path, extra=None), run.load(path)
    run.native_state(), run.load_native_state(state)
                                    the model and the optimizer through the framework's own methods, as bytes
"""

import numpy as np

import mpcore

INF = float("inf")


def fixed(scale, dtype="fp16", master="param", **options):
    """A policy whose dynamic scale starts at `scale`."""
    return mpcore.Policy(dtype, master=master, loss_scale=mpcore.LossScale(init_scale=scale, **options))


def random_arrays(shapes, seed, size=1.0):
    random = np.random.default_rng(seed)
    return {name: (size * random.standard_normal(shape)).astype(np.float32) for name, shape in shapes.items()}


def tensors(run, folder):
    """The bytes of every weight, master and slot."""
    run.save(folder / "snapshot.safetensors")
    saved = mpcore.Checkpoint.read(folder / "snapshot.safetensors")
    found = {("weight", name): value for name, value in run.weights().items()}
    found |= {("master", name): value for name, value in saved.weights.items()}
    found |= {(slot, name): value for name, slots in saved.slots.items() for slot, value in slots.items()}
    return {key: (value.dtype, value.tobytes()) for key, value in found.items()}
