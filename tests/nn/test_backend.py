"""The start-up check, with the CPU posing as a GPU and with stand-in kernels, some of them faulty."""

import collections
import contextlib
import functools
import logging
import sys
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

import lit_tidegsa
from lit_tidegsa.nn.backend import settle
from lit_tidegsa.ops import choice, chunkwise, delta2, recurrence
from lit_tidegsa.util.errors import UserError

GSA2 = {"mixers": ["gsa2"]}
NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def wrong_gradient(field):
    """The outputs are right to the last bit, and one gradient is a tenth too large."""

    def scan(query, writes):
        x = getattr(writes, field)
        return chunkwise.scan(query, writes if x is None else writes._replace(**{field: x + (x - x.detach()) / 10}))

    return scan


def wrong_output(change):
    def scan(query, writes):
        out, state = chunkwise.scan(query, writes)
        return change(out), state

    return scan


def failing(error):
    def scan(query, writes):
        raise error

    return scan


def failing_backward(query, writes):
    out, state = chunkwise.scan(query, writes)
    if out.requires_grad:
        out.register_hook(lambda _: 1 / 0)
    return out, state


FAULTS = {
    "gradient of address": wrong_gradient("address"),
    "gradient of payload": wrong_gradient("payload"),
    "gradient of log-decay": wrong_gradient("log_decay"),
    "gradient of erase gate": wrong_gradient("erase"),
    "gradient of write gate": wrong_gradient("write"),
    "its output differs": wrong_output(lambda out: out * 1.1),
    "by nan": wrong_output(lambda out: out.index_fill(1, torch.tensor(0), torch.nan)),
    "continued output": lambda query, writes: chunkwise.scan(query, writes._replace(state=None)),
    "decoded output": wrong_output(lambda out: out if torch.is_grad_enabled() else -out),
    "RuntimeError: out of resource: shared memory": failing(RuntimeError("out of resource: shared memory")),
    "ZeroDivisionError": failing_backward,
}


@pytest.fixture
def kernels(monkeypatch, caplog):
    """`scans` holds what stands in for each kernel, `causes` why it is unsupported, and `calls` counts its uses."""
    stand_ins = SimpleNamespace(scans={}, causes={}, calls=collections.Counter())
    real = recurrence._module

    def scan(name, query, writes):
        stand_ins.calls[name] += 1
        return stand_ins.scans.get(name, chunkwise.scan)(query, writes)

    def two_stage(query, first, second, between):
        found, state = recurrence.scan(query, first, "triton")
        out, other = recurrence.scan(between(found), second, "triton")
        return out, state, other

    def module(name):
        parts = {"scan": functools.partial(scan, name), "unsupported": lambda *_: stand_ins.causes.get(name)}
        return SimpleNamespace(**parts, two_stage=two_stage) if name in ("fla", "triton") else real(name)

    monkeypatch.setattr(recurrence, "_module", module)
    monkeypatch.setattr(recurrence.importlib.util, "find_spec", lambda name: name)
    monkeypatch.setattr(choice, "KERNEL_DEVICES", ("cpu",))
    monkeypatch.setattr(choice, "_checked", functools.cache(choice._checked.__wrapped__))
    # A command that ran earlier in this process may have taken the logger over.
    monkeypatch.setattr(choice.log, "propagate", True)
    caplog.set_level(logging.INFO, choice.log.name)
    return stand_ins


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def used(kernels, model, ids):
    kernels.calls.clear()
    model(ids[:, :5])
    return dict(kernels.calls)


@pytest.mark.parametrize("name", ["auto", "fla"])
def test_a_kernel_that_crashes_the_gpu_stops_the_run_and_is_named(kernels, monkeypatch, name):
    def crash(*_):
        raise RuntimeError("CUDA error: an illegal memory access was encountered\nFor debugging, ...")

    job = recurrence.Recurrence(1, (recurrence.RecurrenceShape(8, 8, False, True),))
    monkeypatch.setattr(choice, "_mismatch", crash)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: None)
    assert choice._checked.__wrapped__(job, "auto", torch.device("cuda"), torch.float32) == "torch"
    monkeypatch.setattr(torch.cuda, "synchronize", crash)
    with pytest.raises(UserError, match=r"the fla back end crashed the GPU .* encountered\. Use the back end torch"):
        choice._checked(job, name, torch.device("cuda"), torch.float32)


def test_a_cpu_gets_pytorch_with_no_check(scrambled, monkeypatch):
    monkeypatch.setattr(choice, "_checked", None)
    model = scrambled({"mixers": ["gsa2", "swa", "mamba3"], "n_layers": 3, "tide.banks": 2})
    assert [settle(model, name, "cpu", torch.float32) for name in ("auto", "reference")] == ["torch", "reference"]
    with pytest.raises(UserError, match="no back end 'cuda'"):
        settle(model, "cuda", "cpu", torch.float32)


@pytest.mark.parametrize("name", ["triton", "fla"])
def test_a_kernel_by_name_is_refused_on_a_cpu(scrambled, monkeypatch, name):
    monkeypatch.setitem(sys.modules, "fla", None)
    with pytest.raises(UserError, match=rf"the {name} back end cannot run oja2 \[7, 8\] then delta2 \[7, 6\]: "):
        settle(scrambled(GSA2), name, "cpu", torch.float32)


@pytest.mark.parametrize(
    ("lacking", "expected"), [((), "fla"), (("fla",), "triton"), (("fla", "triton"), "torch")], ids=str
)
def test_auto_prefers_fla_then_ours_then_pytorch(kernels, scrambled, ids, caplog, lacking, expected):
    kernels.causes |= dict.fromkeys(lacking, "it has no such size")
    model = scrambled(GSA2)
    assert settle(model, "auto", "cpu", torch.float32) == expected
    assert used(kernels, model, ids) == ({} if expected == "torch" else {expected: 4})
    assert caplog.text.count("it has no such size") == len(lacking) and not warnings(caplog)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_kernel_is_passed_over_or_stops_the_run(kernels, scrambled, ids, caplog, fault, dtype):
    kernels.scans["fla"], model = FAULTS[fault], scrambled(GSA2)
    assert settle(model, "auto", "cpu", dtype) == "triton"
    (warning,) = warnings(caplog)
    assert "fla back end" in warning and fault in warning
    with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
        assert used(kernels, model, ids) == {"triton": 4}
    with pytest.raises(UserError, match=f"the fla back end cannot run .*{fault}"):
        settle(model, "fla", "cpu", dtype)


@pytest.mark.parametrize(
    "changes",
    [{"mixers": [name]} for name in ("gsa", "gdn2", "oja2")]
    + [
        GSA2 | {"gsa2.key_rule": key, "gsa2.value_rule": value}
        for key in ("delta2", "oja2")
        for value in ("delta2", "oja2")
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_trial_has_the_models_sizes_pairing_and_type(kernels, scrambled, ids, changes, dtype):
    seen = set()

    def scan(query, writes):
        seen.add((writes.address.shape[3], writes.payload.shape[3], writes.oja, writes.erase is None, writes.narrow))
        return chunkwise.scan(query, writes)

    kernels.scans["triton"], model = scan, scrambled(changes)
    assert settle(model, "triton", "cpu", dtype) == "triton"
    tried = set(seen)
    seen.clear()
    with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
        model(ids[:, :5])
    assert seen == tried


def test_the_tag_names_each_part_where_they_differ(kernels, scrambled):
    model = scrambled({"mixers": ["gsa2", "mamba3"]})
    assert settle(model, "auto", "cpu", torch.float32) == "mamba3=parallel, memory=fla"


def test_ranks_that_disagree_can_settle_again(kernels, scrambled, ids):
    model = scrambled(GSA2)
    assert [settle(model, name, "cpu", torch.float32) for name in ("auto", "torch")] == ["fla", "torch"]
    assert not used(kernels, model, ids) and not used(kernels, model.double(), ids)


def test_the_check_leaves_the_generator_and_the_model_alone(kernels, scrambled):
    model, before = scrambled(GSA2), torch.get_rng_state()
    settle(model, "auto", "cpu", torch.float32)
    assert torch.equal(torch.get_rng_state(), before) and kernels.calls
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize(
    "mode", [contextlib.nullcontext, torch.inference_mode, lambda: torch.autocast("cpu")], ids=["plain", "infer", "amp"]
)
def test_a_model_that_was_never_settled_checks_on_its_first_call(kernels, scrambled, ids, caplog, mode):
    kernels.scans["fla"], model = FAULTS["gradient of log-decay"], scrambled(GSA2)
    model.checkpoint_activations = True
    with mode():
        logits = model(ids[:, :20])
        assert used(kernels, model, ids) == {"triton": 4}
    assert len(warnings(caplog)) == 1
    if logits.requires_grad:
        logits.sum().backward()


def test_another_type_is_checked_anew(kernels, scrambled, ids, caplog):
    kernels.scans["fla"] = lambda query, writes: chunkwise.scan(query * (1 + (writes.narrow.itemsize == 2)), writes)
    model = scrambled(GSA2)
    assert settle(model, "auto", "cpu", torch.float32) == "fla"
    model.bfloat16()(ids[:, :5])
    assert used(kernels, model, ids) == {"triton": 4} and "bfloat16" in warnings(caplog)[0]


def test_the_bare_functions_check_too(kernels, caplog):
    kernels.scans["fla"] = FAULTS["its output differs"]
    x = torch.full((1, 3, 1, 4), 0.5)
    assert_close(delta2(x, x, x, -x, x, x), delta2(x, x, x, -x, x, x, backend="reference"))
    assert kernels.calls["triton"] and len(warnings(caplog)) == 1


@NEEDS_GPU
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_real_kernels_pass_on_cuda(dtype):
    arch = {"vocab_size": 64, "d_model": 256, "n_layers": 1, "n_heads": 2, "mixers": ["gsa2"], "tide.banks": 2}
    assert settle(lit_tidegsa.build(arch), "triton", "cuda", dtype) == "triton"
