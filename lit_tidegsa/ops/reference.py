"""The recurrence, one token at a time: the definition that every faster form is tested against."""

import torch
from torch import Tensor


def scan(
    query: Tensor, address: Tensor, erased: Tensor | None, written: Tensor, log_decay: Tensor, state: Tensor, oja: bool
) -> tuple[Tensor, Tensor]:
    """S_t = (I − a eᵀ) Diag(exp g) S_{t−1} + a wᵀ, read after each write.

    Args:
        query: [B, T, H, P] if `oja`, else [B, T, H, A].
        address: a, [B, T, H, A].
        erased: e = b ⊙ a, [B, T, H, A], or None for a memory that only accumulates.
        written: w = c ⊙ p, [B, T, H, P].
        log_decay: g, [B, T, H, A].
        state: S_0, [B, H, A, P].
        oja: read S q rather than Sᵀ q.

    Returns:
        The reads, [B, T, H, A] if `oja`, else [B, T, H, P], and S_T.
    """
    reads = []
    for t in range(query.shape[1]):
        state = log_decay[:, t, :, :, None].exp() * state
        update = written[:, t]
        if erased is not None:
            update = update - torch.einsum("bha,bhap->bhp", erased[:, t], state)
        state = state + address[:, t, :, :, None] * update[:, :, None, :]
        reads.append(torch.einsum("bhp,bhap->bha" if oja else "bha,bhap->bhp", query[:, t], state))
    return torch.stack(reads, dim=1), state
