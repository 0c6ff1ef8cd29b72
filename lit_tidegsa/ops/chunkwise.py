"""The recurrence in its chunkwise WY/UT form, in PyTorch (GSA2, arXiv:2610.02816, appendix A).

With rows for a chunk's tokens, P the cumulative decay since the chunk began, and S the state before it:

    L = strictly_lower((E ⊙ P) (A ⊘ P)ᵀ)          R = (I + L)⁻¹ (W − (E ⊙ P) S)
    S' = Diag(P_last) S + (A ⊙ P_last ⊘ P)ᵀ R
    Delta-2:  O = (Q ⊙ P) S + lower((Q ⊙ P) (A ⊘ P)ᵀ) R
    OJA2:     O = P ⊙ (Q Sᵀ + lower(Q Rᵀ) (A ⊘ P))

A ⊘ P overflows fp32 once a chunk's log-decays sum to −89. So the products that hold it are taken in fp64, where
CHUNK × LOG_DECAY_FLOOR = −320 is far from the limit of −709. Nothing is rescaled by a statistic of the chunk, so a
later token cannot reach an earlier output even through rounding.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_tidegsa.ops.writes import Writes

CHUNK = 16
LOG_DECAY_FLOOR = -20.0
"""A faster decay is taken as this one. It keeps 2e-9 of the state, which fp32 cannot tell from nothing."""


def scan(query: Tensor, writes: Writes) -> tuple[Tensor, Tensor]:
    """Takes and returns what `reference.scan` does."""
    (address, erased, written), state, oja = writes.gated(), writes.start(), writes.oja
    query, log_decay = query.to(writes.wide), writes.log_decay.to(writes.wide)
    batch, length, heads, _ = query.shape
    size, dtype = min(CHUNK, length), state.dtype

    def chunked(x: Tensor) -> Tensor:
        """[B, T, H, D] to [chunks, B·H, size, D]. The zeros that fill the last chunk leave the state as it is."""
        if length % size:
            x = F.pad(x, (0, 0, 0, 0, 0, -length % size))
        return x.unflatten(1, (-1, size)).permute(1, 0, 3, 2, 4).flatten(1, 2).contiguous()

    query, written = chunked(query), chunked(written)
    decay = chunked(log_decay).clamp(min=LOG_DECAY_FLOOR).double().cumsum(-2).exp()
    undecayed = chunked(address) / decay
    last = decay[..., -1:, :]

    correction = None
    if erased is not None:
        reach = chunked(erased) * decay
        overlap = (reach @ undecayed.mT).tril(-1).to(dtype)
        identity = torch.eye(size, dtype=dtype, device=state.device)
        inverse = torch.linalg.solve_triangular(overlap, identity, upper=False, unitriangular=True)
        written, correction = inverse @ written, inverse @ reach.to(dtype)

    starts, updates, final = _carry(
        state.flatten(0, 1), last.to(dtype).mT, (undecayed * last).to(dtype).mT, written, correction
    )

    if oja:
        within = (query @ updates.mT).double().tril() @ undecayed
        out = (decay * (within + query @ starts.mT)).to(dtype)
    else:
        query = query * decay
        out = query.to(dtype) @ starts + (query @ undecayed.mT).tril().to(dtype) @ updates
    out = out.unflatten(1, (batch, heads)).permute(1, 0, 3, 2, 4).flatten(1, 2)
    return out[:, :length], final.unflatten(0, (batch, heads))


def _carry(
    state: Tensor, decay: Tensor, address: Tensor, written: Tensor, correction: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The only sequential part: the state before each chunk, each chunk's R, and the last state."""
    starts, updates = [], []
    # Indexing chunk by chunk would make the backward pass quadratic in the length; `unbind` does not.
    corrections = [None] * len(written) if correction is None else correction.unbind()
    for kept, where, update, corrected in zip(
        decay.unbind(), address.unbind(), written.unbind(), corrections, strict=True
    ):
        if corrected is not None:
            update = torch.baddbmm(update, corrected, state, alpha=-1)
        starts.append(state)
        updates.append(update)
        state = torch.baddbmm(kept * state, where, update)
    return torch.stack(starts), torch.stack(updates), state
