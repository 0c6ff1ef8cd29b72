"""`delta2` and `oja2` on a CPU, forward and backward, against the fastest of flash-linear-attention's PyTorch paths."""

import functools
import importlib.util
import sys
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.timing import hardware, measure, report
from lit_tidegsa.ops import delta2, oja2

SHAPE = 4, 512, 4, 64
Rule = Callable[..., tuple[Tensor, Tensor]]


def draw(shape: tuple[int, ...], device: str = "cpu") -> list[Tensor]:
    """q, k, v, log-decay, erase and write. Each token keeps about 85% of the state."""
    q, k, v, g, b, c = torch.randn(6, *shape, device=device)
    return [*(F.normalize(x, dim=-1) for x in (q, k, v)), -F.softplus(g - 2), b.sigmoid(), c.sigmoid()]


def both_passes(rule: Rule, inputs: list[Tensor]) -> Callable[[], list[Tensor]]:
    leaves = [x.clone().requires_grad_() for x in inputs]

    def run() -> list[Tensor]:
        out = rule(*leaves)[0]
        return [out, *torch.autograd.grad(out, leaves, inputs[0].to(out.dtype))]

    return run


def peers() -> dict[Rule, dict[str, Rule]]:
    from fla.ops.gated_oja_rule2.naive import naive_recurrent_gated_oja_rule2
    from fla.ops.gdn2.naive import naive_chunk_gdn2, naive_recurrent_gdn2, naive_recurrent_gdn2_checkpointed

    def named(function: Rule, *sizes: int) -> dict[str, Rule]:
        options = {f", chunks of {size}": {"chunk_size": size} for size in sizes} or {"": {}}
        return {function.__name__ + key: functools.partial(function, scale=1.0, **one) for key, one in options.items()}

    loops = named(naive_recurrent_gdn2) | named(naive_recurrent_gdn2_checkpointed, 16, 64)
    return {delta2: loops | named(naive_chunk_gdn2, 4, 8, 16, 32), oja2: named(naive_recurrent_gated_oja_rule2)}


def main() -> None:
    if importlib.util.find_spec("fla") is None:
        sys.exit("This compares with flash-linear-attention: pip install '.[fla]'")
    print(hardware())
    torch.manual_seed(0)
    inputs, calls = draw(SHAPE), {}
    for rule, paths in peers().items():
        runs = {name: both_passes(path, inputs) for name, path in paths.items()}
        trials = measure(runs, rounds=2, warmup=0)
        fastest = min(trials, key=lambda name: min(trials[name]))
        print(f"FLA's fastest path for {rule.__name__}, of {len(paths)}: {fastest}", flush=True)
        calls["FLA", rule], calls["ours", rule] = runs[fastest], both_passes(rule, inputs)
        torch.testing.assert_close(calls["ours", rule](), calls["FLA", rule](), atol=1e-4, rtol=0)
        # Ours needs fp64 in the backward pass too once a chunk's log-decays sum to less than −35.
        calls["ours, fast decay", rule] = both_passes(rule, [*inputs[:3], 20 * inputs[3], *inputs[4:]])

    times = measure({f"{who} {rule.__name__}": call for (who, rule), call in calls.items()}, rounds=9, warmup=1)
    for who in ("FLA", "ours", "ours, fast decay"):
        times[who] = [sum(pair) for pair in zip(times[f"{who} delta2"], times[f"{who} oja2"], strict=True)]
    for name in ("delta2", "oja2"):
        report(name, times, f"FLA {name}", f"ours {name}")
    report("delta2 + oja2", times, "FLA", "ours", at_least=8)
    report("delta2 + oja2", times, "FLA", "ours, fast decay", at_least=8)


if __name__ == "__main__":
    main()
