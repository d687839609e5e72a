"""An accelerator like Apple's, made of the CPU's memory and kernels: it has no float64, and a generator of its own.

A back end cannot be taken back, so `install` is for a process of its own.
"""

from types import SimpleNamespace

import torch
from torch.utils import _pytree, backend_registration

NAME = "mock"
seen = SimpleNamespace(copied_to_host=0, products=set())  # A count of elements, and the dtypes of linear layers.
_kept, _generator = [], torch.Generator()
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


def _alias(target, source):
    memory = source.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), target.device, memory.nbytes())
    place = source.storage_offset(), source.shape, source.stride()
    torch.ops.aten.set_.source_Storage_storage_offset.redispatch(_CPU, target, storage, *place)
    _kept.append(memory)
    return target


def _on_host(value):
    if isinstance(value, torch.device):
        return torch.device("cpu")
    is_ours = isinstance(value, torch.Tensor) and not value.is_cpu
    if not is_ours:
        return value
    host = torch.empty(value.shape if not value.numel() else 0, dtype=value.dtype)
    return _alias(host, value) if value.numel() else host  # An empty one may be an `out` that is to grow.


def _on_device(tensor):
    if tensor.dtype is torch.float64:
        raise TypeError("This device has no float64.")
    return _alias(torch._C._acc.create_empty_tensor((0,), tensor.dtype), tensor)


def _run(operation, *args, **kwargs):
    kinds = [str(each.type) for each in operation._schema.arguments]  # Python's numbers have lost their wrapping.
    args = [torch.tensor(x) if type(x) is int and kind == "Tensor" else x for x, kind in zip(args, kinds, strict=False)]
    given, structure = _pytree.tree_flatten((args, kwargs))
    if operation is torch.ops.aten._copy_from.default:
        seen.copied_to_host += args[0].numel() * args[1].is_cpu
        _on_host(args[1]).copy_(_on_host(args[0]))
        return args[1]
    if any(isinstance(x, torch.Tensor) and x.is_cpu and x.ndim for x in given) and "index" not in str(operation):
        raise RuntimeError(f"{operation} got tensors on two devices.")
    args, kwargs = _pytree.tree_unflatten(hosted := list(map(_on_host, given)), structure)
    with torch.random.fork_rng([], enabled=(draws := torch.Tag.nondeterministic_seeded in operation.tags)):
        draws and torch.set_rng_state(_generator.get_state())
        result = operation(*args, **kwargs)
        draws and _generator.set_state(torch.get_rng_state())
    own = {id(host): x for host, x in zip(hosted, given, strict=True) if host is not x}

    def back(host):
        if (tensor := own.get(id(host))) is None:
            return _on_device(host)
        return tensor if tensor.shape == host.shape else _alias(tensor, host)

    return _pytree.tree_map_only(torch.Tensor, back, result)


def _autocast_linear(*args):
    seen.products.add(dtype := torch.get_autocast_dtype(NAME))
    with torch.autocast(NAME, enabled=False):
        return torch.nn.functional.linear(*(x.to(dtype) for x in args))


class _Module(backend_registration._DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def manual_seed_all(self, seed):
        _generator.manual_seed(seed)

    def get_rng_state(self, device):
        return _generator.get_state()

    def set_rng_state(self, state, device):
        _generator.set_state(state)


def install():
    backend_registration._setup_privateuseone_for_python_backend(NAME, _Module())
    _kept.extend([every := torch.library.Library("_", "IMPL"), aten := torch.library.Library("aten", "IMPL")])
    every.fallback(_run, "PrivateUse1")
    every.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    aten.impl("linear", _autocast_linear, "AutocastPrivateUse1")
    torch.autograd.set_multithreading_enabled(False)
