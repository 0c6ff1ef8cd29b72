"""AdamW and its schedule."""

import math

import torch
from torch import nn

from lit_tidegsa.train.config import OptimConfig


def adamw(model: nn.Module, config: OptimConfig, fused: bool) -> torch.optim.AdamW:
    """Gains, biases and decay parameters are the model's vectors, and get no weight decay."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in parameters if p.ndim >= 2], "weight_decay": config.weight_decay},
        {"params": [p for p in parameters if p.ndim < 2], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=config.lr, betas=config.betas, fused=fused)


def learning_rate(config: OptimConfig, step: int, max_steps: int) -> float:
    """The rate of step 1 to `max_steps`. It has no state, so a checkpoint cannot bring back a stale schedule."""
    warmup = round(config.warmup * max_steps)
    if step <= warmup:
        return config.lr * step / warmup
    cosine = (1 + math.cos(math.pi * (step - warmup) / (max_steps - warmup))) / 2
    return config.lr * (config.min_lr_ratio + (1 - config.min_lr_ratio) * cosine)
