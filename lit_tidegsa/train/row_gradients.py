"""What each row of the look-up tables receives over a run, for the `gradients` probe."""

from collections.abc import Sequence

import torch
from torch import Tensor


class RowGradients:
    """Sums each row's squared gradient norm. Give it every step's gradients, averaged over ranks and not clipped."""

    def __init__(self, banks: int, vocab_size: int) -> None:
        self._sums = {
            # Σ over steps of ‖∇ E_k[v]‖², and the same for the input embedding.
            "row_energy": torch.zeros(banks, vocab_size, dtype=torch.float64),
            "input_energy": torch.zeros(vocab_size, dtype=torch.float64),
            # The steps in which any bank's row had a gradient other than zero; with no banks, the embedding's.
            "row_steps": torch.zeros(vocab_size, dtype=torch.int64),
            "steps": torch.zeros((), dtype=torch.int64),
        }

    @torch.no_grad()
    def add(self, banks: Sequence[Tensor], embedding: Tensor | None = None) -> None:
        """Adds one [vocab, width] gradient per bank, and the input embedding's. Each may be dense, sparse or sharded.

        A step that overflowed is left out, as the loss scaler leaves it out of training. Nothing waits for the device.
        """
        if len(banks) != len(self._sums["row_energy"]):
            raise ValueError(f"expected the gradients of {len(self._sums['row_energy'])} banks, got {len(banks)}")
        energy = torch.stack([_energy(gradient) for gradient in (*banks, embedding) if gradient is not None])
        finite = energy.isfinite().all()
        energy = energy.where(finite, 0)
        sums = self._sums = {name: value.to(energy.device) for name, value in self._sums.items()}
        sums["row_energy"] += energy[: len(banks)]
        if embedding is not None:
            sums["input_energy"] += energy[-1]
        sums["row_steps"] += (energy[: len(banks) or 1] > 0).any(0)
        sums["steps"] += finite

    def state_dict(self) -> dict[str, Tensor]:
        return {name: value.to("cpu", copy=True) for name, value in self._sums.items()}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self._sums = {name: state[name].clone() for name in self._sums}


def _energy(gradient: Tensor) -> Tensor:
    """Each row's squared norm, [vocab]."""
    if gradient.is_sparse:
        gradient = gradient.coalesce()  # A row's occurrences add up before they are squared.
        rows = _energy(gradient.values())
        return rows.new_zeros(len(gradient)).index_copy_(0, gradient.indices()[0], rows)
    norms = torch.linalg.vector_norm(gradient, dim=1, dtype=torch.promote_types(gradient.dtype, torch.float32))
    return (norms.full_tensor() if hasattr(norms, "full_tensor") else norms).double().square()
