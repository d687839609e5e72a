"""`mx.rtc` for a machine with no GPU: the same CUDA C, built by the host's compiler and run thread after thread.

A launch checks its arguments as MXNet does, and waits for the arrays that it is passed and for no others.
"""

import ctypes
import re
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import mxnet as mx
import numpy as np
import pytest

from mpcore.mxnet import _cuda, _memory

_SHIM = """
#define __global__
#define __device__
extern "C" { float sqrtf(float); float fabsf(float); float copysignf(float, float); double pow(double, double); }
static struct { unsigned x; } blockIdx, threadIdx, gridDim;
static float widen(unsigned short x) { return __builtin_bit_cast(_Float16, x); }
static unsigned short narrow(float x) { return __builtin_bit_cast(unsigned short, (_Float16)x); }
"""
# Backwards, since a GPU promises no order.
_LAUNCHER = """
extern "C" void launch_{name}(unsigned blocks, unsigned threads, {parameters}) {{
    gridDim.x = blocks;
    for (blockIdx.x = blocks; blockIdx.x--;) for (threadIdx.x = threads; threadIdx.x--;) {name}({arguments});
}}
"""
_SCALARS = {np.float32: ctypes.c_float, np.int64: ctypes.c_int64}
launches = []  # The name of each kernel launched.


class Module:
    def __init__(self, source, options=(), exports=()):
        contraction = "off" if "--fmad=false" in options else "fast"
        for name, parameters in re.findall(r"__global__ void (\w+)\((.*)\)", source):
            arguments = ", ".join(re.findall(r"(\w+)(?:,|$)", parameters))
            source += _LAUNCHER.format(name=name, parameters=parameters, arguments=arguments)
        with tempfile.TemporaryDirectory() as folder:
            library = Path(folder, "kernels.so")
            command = ["g++", "-x", "c++", "-shared", "-fPIC", f"-ffp-contract={contraction}", "-o", library, "-"]
            subprocess.run(command, input=_SHIM + source, text=True, check=True)
            self.library = ctypes.CDLL(library)

    def get_kernel(self, name, signature):
        declared = [re.fullmatch(r"(?:const )?(\w+) (\*?)\w+", each.strip()).groups() for each in signature.split(",")]
        types = [(mx.rtc._DTYPE_CPP_TO_NP[kind], bool(pointer)) for kind, pointer in declared]
        return Kernel(name, getattr(self.library, f"launch_{name}"), types)


class Kernel:
    def __init__(self, name, function, types):
        self.name, self.function, self.types = name, function, types

    def launch(self, args, ctx, grid_dims, block_dims, shared_mem=0):
        assert grid_dims[0] > 0
        assert 0 < block_dims[0] <= 1024
        assert grid_dims[1:] == block_dims[1:] == (1, 1)
        values = []
        for value, (dtype, is_array) in zip(args, self.types, strict=True):
            if is_array:
                assert (value.dtype, value.context) == (dtype, ctx)
                value.wait_to_read()
                values.append(ctypes.c_void_p(*_memory.addresses([value])))
            else:
                assert isinstance(value, mx.base.numeric_types)
                values.append(_SCALARS[dtype](value))
        launches.append(self.name)
        self.function(grid_dims[0], block_dims[0], *values)


@contextmanager
def as_gpu():
    """Have the adapter take every context for a GPU."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mx.rtc, "CudaModule", Module)
        patch.setattr(_cuda, "runs_on", lambda context: True)
        yield
