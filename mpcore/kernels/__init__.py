"""The fused step: its plan, its NumPy reference, and the writers that print it as kernels. Not public."""
