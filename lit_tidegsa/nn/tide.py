"""TIDE (arXiv:2605.06216): token-memory banks, looked up once a pass and routed into the layers."""

import torch
from torch import Tensor, nn

from lit_tidegsa.nn.config import ArchConfig, TideConfig
from lit_tidegsa.nn.costs import Cost
from lit_tidegsa.nn.init import STD, Generators
from lit_tidegsa.nn.layers import Linear, RMSNorm, Table


def keys_read(tide: TideConfig) -> set[str]:
    """The keys under `tide` that affect a model with these settings."""
    if not tide.banks:
        return {"banks"}
    unread = {"router_bias"} if tide.router != "context" else set()
    return set(TideConfig.types()) - unread - ({"bank_dim"} if tide.tables == "input" else set())


class Banks(nn.Module):
    """M_k(v) = RMSNorm(E_k[v]) for k = 1..K."""

    def __init__(self, arch: ArchConfig, vocab_size: int) -> None:
        super().__init__()
        own = arch.tide.banks if arch.tide.tables == "own" else 0
        self.tables = nn.ModuleList(Table(vocab_size, arch.bank_size) for _ in range(own))
        self.norms = nn.ModuleList(RMSNorm(arch.bank_size, arch.norm_eps) for _ in range(arch.tide.banks))

    def forward(self, ids: Tensor, embedded: Tensor) -> Tensor:
        """Token ids [B, T] and their input embedding [B, T, d] to the memory, [B, T, K, bank_dim]."""
        rows = [table(ids) for table in self.tables] or [embedded] * len(self.norms)
        return torch.stack([norm(row) for norm, row in zip(self.norms, rows, strict=True)], dim=-2)


class Injection(nn.Module):
    """One layer's term: m = Σ_k a_k M_k(v) with a = softmax(W_r n). The last of the K + 1 banks is zero."""

    def __init__(self, arch: ArchConfig) -> None:
        super().__init__()
        tide = arch.tide
        self.banks, self.bank_size = tide.banks, arch.bank_size
        self.choices = tide.banks + tide.null_bank
        self.router = Linear(arch.d_model, self.choices, tide.router_bias) if tide.router == "context" else None
        self.logits = nn.Parameter(torch.empty(self.choices)) if tide.router == "static" else None
        self.out = Linear(arch.bank_size, arch.d_model) if arch.bank_size != arch.d_model else nn.Identity()

    def draw(self, generators: Generators) -> None:
        if self.logits is not None:
            self.logits.normal_(0, STD, generator=generators("logits"))

    def weights(self, n: Tensor) -> Tensor:
        """a, [B, T, K + 1] with a null bank and [B, T, K] without."""
        if self.router is not None:
            return self.router(n).softmax(-1)
        logits = n.new_zeros(self.choices) if self.logits is None else self.logits
        return logits.softmax(-1).expand(*n.shape[:-1], -1)

    def forward(self, n: Tensor, memory: Tensor) -> Tensor:
        """The MLP's input [B, T, d] and the memory [B, T, K, bank_dim] to m, [B, T, d]."""
        return self.out((self.weights(n)[..., : self.banks, None] * memory).sum(-2))

    def own_cost(self, seq_len: int) -> Cost:
        return Cost(flops=2 * self.banks * self.bank_size)
