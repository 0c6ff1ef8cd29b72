"""The kernels compile for GPUs that are not there. `python -m benchmarks.compiled` does it at the papers' shapes."""

import contextlib
from types import SimpleNamespace

import pytest
import torch

from benchmarks import compiled
from benchmarks.ahead_of_time import CARDS, Kernel, compiled_for
from lit_tidegsa.ops.kernels import plan
from lit_tidegsa.ops.kernels.read import read
from lit_tidegsa.ops.kernels.write import write
from lit_tidegsa.ops.writes import Writes
from tests.ops.kernels.test_memory import CHUNKWISE


def test_every_kernel_compiles():
    with compiled_for(CARDS["sm_90"]) as kernels:
        compiled.gsa2(16, 16, 16, torch.float16)
        compiled.banks(8, 2048)
        compiled.softmax(50_257, torch.bfloat16)
    assert {kernel.name for kernel in kernels} == {*CHUNKWISE, "carry_kernel", *compiled.WITHOUT_PRODUCTS}
    assert not [(kernel, fault) for kernel in kernels for fault in compiled.faults(kernel, CARDS["sm_90"], tuned=True)]


def read_of_the_first_stage():
    """Compiles the kernel that made an illegal memory access on an H200, when ptxas 12.8 assembled it with wgmma."""
    x = torch.zeros(1, 64, 16, 128)
    states, updates = (torch.zeros(16, rows, 128, dtype=torch.bfloat16) for rows in (128, 64))
    with compiled_for(CARDS["sm_90"]) as kernels:
        read(x, x, x, states, updates, 128, True, torch.bfloat16, torch.float32)
    return kernels[0]


@pytest.mark.skipif(plan.get_ptxas(90).version != "12.8", reason="needs ptxas 12.8")
def test_hopper_avoids_the_instructions_that_ptxas_12_8_gets_wrong(monkeypatch):
    kernel = read_of_the_first_stage()
    assert (kernel.tensor_cores, kernel.unset) == (("mma",), False)
    monkeypatch.setattr(plan, "SOUND_WGMMA", (12, 8))
    kernel = read_of_the_first_stage()
    assert (kernel.tensor_cores, kernel.unset) == (("wgmma",), True)


@pytest.mark.parametrize(
    ("major", "ptxas", "used"),
    [(9, "12.8", 80), (9, "13.1", 80), (9, "13.3", 90), (9, "13.10", 90), (8, "12.8", 80), (10, "12.9", 100)],
)
def test_only_hopper_with_an_older_ptxas_changes_instructions(monkeypatch, major, ptxas, used):
    properties = SimpleNamespace(major=major, minor=0, shared_memory_per_block_optin=1234)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    monkeypatch.setattr(plan, "get_ptxas", lambda capability: SimpleNamespace(version=ptxas))
    assert plan.card_of(torch.device("cuda")) == (used, 1234)


def test_the_largest_state_fits_99_kb():
    x = torch.zeros(1, 64, 1, 256, dtype=torch.bfloat16)
    with compiled_for(CARDS["sm_86"]) as kernels:
        write([Writes(x, x, x.float(), x, x, None, False)])
    assert [kernel.name for kernel in kernels if 0 < kernel.shared <= 99 * 1024] == ["prepare_kernel", "carry_kernel"]


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"spilled": 8}, "SPILLS"),
        ({"shared": 228 * 1024}, "DOES NOT FIT"),
        ({"tensor_memory": 1024}, "DOES NOT FIT"),
        ({"tensor_cores": ()}, "NO TENSOR CORES"),
        ({"atomics": True}, "ATOMICS"),
        ({"unset": True}, "UNSET REGISTERS"),
    ],
)
def test_a_fault_fails_the_command(monkeypatch, capsys, change, fault):
    kernel = Kernel("carry_kernel", 128, 0, 1024, 0, ("mma",), False, False)._replace(**change)
    monkeypatch.setattr(compiled, "compiled_for", lambda card: contextlib.nullcontext([kernel]))
    monkeypatch.setitem(compiled.PARTS, "paper", [compiled.Case("a stand-in", lambda: None)])
    assert compiled.main(["--only", "paper"]) == 1
    assert fault in capsys.readouterr().out
