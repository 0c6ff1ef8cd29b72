"""Compiles every Triton kernel for GPUs that need not be there, and prints what each would take of them.

    python -m benchmarks.compiled [--only paper largest] [--cards sm_80 sm_86 sm_90 sm_100]

It exits 1 if a kernel does not fit its card, uses atomics or reads a register that was never set, or if at the papers'
shapes one spills or a chunkwise one has no tensor-core instruction. Nothing runs, so it says nothing of speed.
"""

import argparse
import sys
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton

from benchmarks.ahead_of_time import CARDS, Kernel, compiled_for
from lit_tidegsa.ops.kernels import loss, tide
from lit_tidegsa.ops.kernels.plan import Card
from lit_tidegsa.ops.recurrence import two_stage
from lit_tidegsa.ops.writes import Writes

WITHOUT_PRODUCTS = ("decode_kernel", "mix_kernel", "loss_kernel")


def gsa2(slots: int, key: int, value: int, dtype: torch.dtype) -> None:
    """A training step of 16 heads and one decoded token, with each tensor typed as a model under autocast has it."""

    def tensor(length: int, size: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.zeros(1, length, 16, size, dtype=dtype, requires_grad=True)

    def run(length: int, *states: torch.Tensor | None) -> tuple[torch.Tensor, ...]:
        code = tensor(length, slots, torch.float32)
        first, second = (
            Writes(
                code,
                tensor(length, size, torch.float32 if oja else dtype),
                tensor(length, slots, torch.float32),
                tensor(length, slots, dtype),
                tensor(length, size, dtype),
                state,
                oja,
            )
            for size, state, oja in zip((key, value), states, (True, False), strict=True)
        )
        return two_stage(tensor(length, key, torch.float32), first, second, F.silu, "triton")

    out, *states = run(64, None, None)
    out.backward(torch.zeros_like(out))
    with torch.no_grad():
        run(1, *states)


def banks(count: int, width: int) -> None:
    tables, weights = [torch.zeros(16, width)] * count, torch.zeros(16, count, requires_grad=True)
    tide.mix(weights, *tide.source(torch.arange(16), tables, torch.ones(count, width), 1e-6)).sum().backward()


def softmax(vocab_size: int, dtype: torch.dtype) -> None:
    loss.to_gradient_(torch.zeros(1, vocab_size, dtype=dtype), torch.arange(1), 1e-6, torch.zeros(1), torch.zeros(1))


class Case(NamedTuple):
    title: str
    launch: Callable[[], None]


PARTS = {
    "paper": [
        Case("GSA2, head size 128, 128 slots, bf16", lambda: gsa2(128, 128, 128, torch.bfloat16)),
        Case("TIDE, width 2048, K = 8", lambda: banks(8, 2048)),
        Case("TIDE, width 2048, K = 24", lambda: banks(24, 2048)),
        Case("The loss over 32,000 ids, bf16", lambda: softmax(32_000, torch.bfloat16)),
        Case("The loss over 128,256 ids, bf16", lambda: softmax(128_256, torch.bfloat16)),
    ],
    "largest": [
        Case("GSA2, head size 256, 256 slots, bf16", lambda: gsa2(256, 256, 256, torch.bfloat16)),
        Case("GSA2, head size 256, 256 slots, fp32", lambda: gsa2(256, 256, 256, torch.float32)),
        Case("GSA2, keys of 256, values of 128, 256 slots, bf16", lambda: gsa2(256, 256, 128, torch.bfloat16)),
    ],
}
DEFAULT_CARDS = {"paper": ["sm_80", "sm_90", "sm_100"], "largest": ["sm_86"]}


def faults(kernel: Kernel, card: Card, tuned: bool) -> list[str]:
    """What is wrong with it. Shapes that the tiles are not `tuned` for may be slow."""
    found = {
        "DOES NOT FIT": not kernel.fits(card),
        "ATOMICS": kernel.atomics,
        "UNSET REGISTERS": kernel.unset,
        "SPILLS": tuned and kernel.spilled > 0,
        "NO TENSOR CORES": tuned and not kernel.tensor_cores and kernel.name not in WITHOUT_PRODUCTS,
    }
    return [fault for fault, there in found.items() if there]


def report(case: Case, card: str, tuned: bool) -> int:
    """Prints a row for each kernel, in the order of their launches, and returns the number of faults."""
    with compiled_for(CARDS[card]) as kernels:
        case.launch()
    print(f"\n{card} ({CARDS[card].shared // 1024} KB): {case.title}")
    print(f"  {'kernel':<24} registers  spilled bytes  shared KB  tensor cores")
    for kernel in kernels:
        figures = f"{kernel.name:<24} {kernel.registers:>9} {kernel.spilled:>14} {kernel.shared / 1024:>10.1f}"
        print(f"  {figures}  {', '.join(kernel.tensor_cores) or '-'}", *faults(kernel, CARDS[card], tuned), flush=True)
    return sum(len(faults(kernel, CARDS[card], tuned)) for kernel in kernels)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--cards", nargs="+", choices=CARDS, help="by default sm_86 for `largest`, else the others")
    options = parser.parse_args(arguments)
    print(f"Triton {triton.__version__}")
    count = sum(
        report(case, card, tuned=part == "paper")
        for part in options.only
        for card in options.cards or DEFAULT_CARDS[part]
        for case in PARTS[part]
    )
    print(f"\nFAILED: {count} faults" if count else "\nEvery kernel passes")
    return int(count > 0)


if __name__ == "__main__":
    sys.exit(main())
