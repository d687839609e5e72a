"""Other tools' file formats as plain values and lazy tensors. They need none of those tools, and run nothing."""
