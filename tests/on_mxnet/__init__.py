import mpcore.mxnet  # noqa: F401  # A bare `import mxnet` fails on NumPy 1.24 and later.
