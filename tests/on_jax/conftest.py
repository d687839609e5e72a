"""With `--gpu` these tests run on a GPU, and need only JAX, Optax and pytest."""

import pytest

# They need other libraries, or start processes that use the CPU.
_NOT_ON_A_GPU = (
    "test_golden.py",
    "test_libraries.py",
    "test_models.py",
    "test_processes.py",
    "test_more_rules.py",
    "test_small_slots.py",
)


def pytest_ignore_collect(collection_path, config):
    return (config.getoption("gpu") and collection_path.name in _NOT_ON_A_GPU) or None


@pytest.fixture(autouse=True)
def _device(request):
    import jax  # Not before the run has chosen its platforms.

    with jax.default_device(jax.devices("cuda" if request.config.getoption("gpu") else "cpu")[0]):
        yield
