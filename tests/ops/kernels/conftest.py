import importlib.util

import pytest
import torch

if importlib.util.find_spec("triton") is None:
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture
def device():
    """The GPU where there is one. Otherwise the CPU, with kernels interpreted until the test ends."""
    if torch.cuda.is_available():
        yield "cuda"
    else:
        from tests.ops.kernels.interpreter import interpreted

        with interpreted():
            yield "cpu"


@pytest.fixture(autouse=True)
def empty_is_nan():
    """New tensors start as NaN, so an entry that a kernel fails to write shows."""
    before = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(before[0], warn_only=before[1])
