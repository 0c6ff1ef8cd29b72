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
