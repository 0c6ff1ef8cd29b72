import pytest
import torch
from torch.testing import assert_close

from lit_tidegsa.ops.norm import to_length


@pytest.mark.parametrize("length", [1.0, 0.3])
def test_it_matches_the_formula_to_the_second_derivative(length):
    x = torch.randn(4, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    x[0] = 0
    x.requires_grad_()
    assert_close(to_length(x, length, 0.1), length * x / (x.square().sum(-1, keepdim=True) + 0.1).sqrt())
    assert torch.equal(to_length(x, length, 0.1), to_length(x.detach(), length, 0.1))
    assert torch.autograd.gradcheck(to_length, (x, length, 0.1))
    assert torch.autograd.gradgradcheck(to_length, (x, length, 0.1))
    assert_close(torch.vmap(lambda row: to_length(row, length, 0.1))(x), to_length(x, length, 0.1))
