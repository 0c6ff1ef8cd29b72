import torch

from lit_tidegsa.train.row_gradients import RowGradients


def test_sparse_dense_overflowed_and_resumed_steps():
    rows = torch.tensor([[3.0, 0], [0, 4], [1, 1], [-1, -1]])
    sparse = torch.sparse_coo_tensor([[1, 1, 3, 3]], rows, (4, 2), check_invariants=True)
    dense = torch.tensor([[0.0, 0], [1, 0], [0, 2], [0, 0]])
    first, second = RowGradients(2, 4), RowGradients(2, 4)
    first.add([sparse, dense], torch.ones(4, 3))
    first.add([sparse, dense * torch.inf], torch.ones(4, 3))
    second.load_state_dict(first.state_dict())
    second.add([sparse.to_dense().bfloat16(), 0 * dense])
    state = second.state_dict()
    assert state["row_energy"].tolist() == [[0, 50, 0, 0], [0, 1, 4, 0]]
    assert torch.allclose(state["input_energy"], torch.full((4,), 3.0).double())
    assert (state["row_steps"].tolist(), int(state["steps"])) == ([0, 2, 1, 0], 2)
    assert int(first.state_dict()["steps"]) == 1
