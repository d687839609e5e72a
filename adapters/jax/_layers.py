"""What a whole nnx model says about its layers. A tree of its arrays shows only names and shapes."""

from mpcore.checkpoint.moving.layouts import Axes, transposed_kernel_axes
from mpcore.jax._trees import Tree, is_flax


def layer_axes(model: Tree) -> dict[str, Axes]:
    """Those of its transposed convolutions, which have two layouts."""
    if not is_flax(model, "Module"):
        return {}
    from flax import nnx

    return {
        ".".join(map(str, (*path, "kernel"))): transposed_kernel_axes(len(x.kernel_shape), x.transpose_kernel)
        for path, x in nnx.iter_graph(model)
        if is_flax(x, "ConvTranspose")
    }
