import pytest
import torch

NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NO_GPU)])
def device(request):
    return request.param


@pytest.fixture(params=["reference", "torch"])
def backend(request):
    return request.param


@pytest.fixture
def inside_nan():
    """Copies a tensor into the middle of a larger one full of NaN, so that a read past any edge shows."""

    def copy(x):
        buffer = x.new_full([size + 5 for size in x.shape], torch.nan)
        return buffer[tuple(slice(2, 2 + size) for size in x.shape)].copy_(x)

    return copy


@pytest.fixture
def outputs_and_gradients():
    """Runs a function of named tensors. Returns its outputs, and the gradients of a fixed random mix of them."""

    def run(function, inputs):
        leaves = {name: x.detach().requires_grad_() for name, x in inputs.items() if x is not None}
        outputs = function(**(inputs | leaves))
        generator = torch.Generator().manual_seed(1)
        loss = sum((y.cpu().double() * torch.randn(y.shape, generator=generator)).sum() for y in outputs)
        gradients = torch.autograd.grad(loss, list(leaves.values()))
        found = {f"output {index}": y for index, y in enumerate(outputs)}
        found |= {f"gradient of {name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}
        return {name: value.detach().cpu().double() for name, value in found.items()}

    return run
