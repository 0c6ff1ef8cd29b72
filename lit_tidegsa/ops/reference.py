"""The recurrence, one token at a time: the definition that every faster form is tested against."""

import torch
from torch import Tensor

from lit_tidegsa.ops.writes import Writes


def scan(query: Tensor, writes: Writes) -> tuple[Tensor, Tensor]:
    """Reads after each write. Returns the reads, shaped like `writes.value`, and the last state."""
    (address, erased, written), state = writes.gated(), writes.start()
    query, decay = query.to(writes.wide), writes.log_decay.to(writes.wide).exp()
    reads = []
    for t in range(query.shape[1]):
        state = decay[:, t, :, :, None] * state
        update = written[:, t]
        if erased is not None:
            update = update - torch.einsum("bha,bhap->bhp", erased[:, t], state)
        state = state + address[:, t, :, :, None] * update[:, :, None, :]
        reads.append(torch.einsum("bhp,bhap->bha" if writes.oja else "bha,bhap->bhp", query[:, t], state))
    return torch.stack(reads, dim=1), state
