"""A GSA2 model's training step at length 8,192 against itself at 512, with as many tokens in each."""

import functools
from collections.abc import Callable, Sequence

import torch

import lit_tidegsa
from benchmarks.timing import hardware, measure, report
from lit_tidegsa.nn.decoder import Decoder
from lit_tidegsa.nn.loss import objective

ARCH = {"vocab_size": 1024, "d_model": 256, "n_layers": 2, "n_heads": 4, "mixers": ["gsa2"], "gsa2.slots": 64}


def steps(model: Decoder, lengths: Sequence[int], dtype: torch.dtype) -> dict[str, Callable[[], None]]:
    """A whole step at each length, by name. Each takes as many tokens as the longest has."""
    optimiser, device = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True), model.head_weight.device
    tokens = torch.randint(len(model.head_weight), (max(lengths),), device=device)

    def step(ids: torch.Tensor) -> None:
        optimiser.zero_grad()
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            loss = objective(model, ids, ids.roll(-1, 1))[0] / ids.numel()
        loss.backward()
        optimiser.step()

    return {f"length {length:,}": functools.partial(step, tokens.view(-1, length)) for length in lengths}


def main() -> None:
    print(hardware())
    times = measure(steps(lit_tidegsa.build(ARCH), (512, 8192), torch.float32), rounds=7, warmup=1)
    report("GSA2 tokens a second, long over short", times, *times, at_least=0.9)


if __name__ == "__main__":
    main()
