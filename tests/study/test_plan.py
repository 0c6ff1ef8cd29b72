import pytest
import torch
import yaml

import lit_tidegsa
from lit_tidegsa.nn.costs import QUANTITIES
from lit_tidegsa.nn.loss import objective
from lit_tidegsa.study import estimates
from lit_tidegsa.study.plan import make_plan
from lit_tidegsa.study.spec import read_study

BANKS, MLP, VALUE = "model.arch.tide.banks", "model.arch.mlp_hidden", "model.arch.gsa2.value_dim"
TIDE = {"set": {BANKS: 4}}
LR = {"model.optim.lr": {"low": 1e-3, "high": 1e-1, "log": True}}


def study(project, arms, **more):
    return project.write("study.yaml", yaml.safe_dump({"arms": arms, **more}, sort_keys=False))


def plan(project, arms, *flags, **more):
    return project("plan", study(project, arms, **more), "--json", *flags).json


def match(equal, vary, arm="tide", **more):
    return {"arm": arm, "equal": equal, "vary": vary, **more}


@pytest.mark.parametrize(
    ("target", "own", "equal", "vary"),
    [
        ({BANKS: 4}, {}, "params", MLP),
        ({BANKS: 4}, {BANKS: 1}, "params", "model.arch.tide.bank_dim"),
        ({BANKS: 4}, {BANKS: 1}, "lookup_params", "model.arch.tide.bank_dim"),
        ({"model.arch.mixers": ["gsa2"]}, {}, "matrix_params", MLP),
        ({"model.arch.mixers": ["gsa2"]}, {}, "flops_per_token", MLP),
        ({"model.arch.mixers": ["gsa2"]}, {}, "train_flops", "trainer.max_steps"),
        ({"model.arch.mixers": ["gsa2"]}, {"model.arch.mixers": ["gdn2"]}, "state_size", VALUE),
        ({"model.arch.mixers": ["gsa2"]}, {"model.arch.mixers": ["swa"]}, "state_size", "model.arch.window"),
        ({"model.arch.d_model": 192}, {}, "params", "model.arch.d_model"),
        ({"model.arch.n_layers": 11}, {}, "params", "model.arch.n_layers"),
    ],
)
def test_a_match_is_the_nearest_value_and_within_1_percent(project, target, own, equal, vary):
    arms = {"tide": {"set": target}, "control": {"set": own, "match": match(equal, vary)}}
    planned = plan(project, arms)["arms"]
    wanted, control = planned["tide"][equal], planned["control"]
    assert control[equal] == pytest.approx(wanted, rel=0.01)
    assert control["params"] == sum(
        p.numel() for p in lit_tidegsa.build(control["config"]["model"]["arch"]).parameters()
    )

    value, step = control["matches"][0]["value"], 8 if vary.endswith("d_model") else 1
    nearby = plan(project, {"near": {"set": own, "grid": {vary: [value - step, value + step]}}})["arms"]
    assert all(abs(arm[equal] - wanted) >= abs(control[equal] - wanted) for arm in nearby.values())


@pytest.mark.parametrize("order", [1, -1])
def test_two_quantities_are_held_at_once(project, order):
    matches = [match("state_size", VALUE, "gsa2"), match("params", MLP, "gsa2")][::order]
    arms = {
        "gsa2": {"set": {"model.arch.mixers": ["gsa2"]}},
        "gdn2": {"set": {"model.arch.mixers": ["gdn2"]}, "match": matches},
    }
    planned = plan(project, arms, set={MLP: 2048, "model.arch.gsa2.slots": 32})["arms"]
    for quantity in ("state_size", "params"):
        assert planned["gdn2"][quantity] == pytest.approx(planned["gsa2"][quantity], rel=0.001)


def test_layers_apply_in_order_and_a_control_takes_nothing_from_its_target(project):
    arms = {
        "control": {"match": match("params", MLP, "tide-2-true", multiple_of=2)},
        "tide": {
            "set": {"model.optim": {"lr": 0.4, "warmup": 0.4}},
            "grid": {BANKS: [2], "model.arch.tide.null_bank": [True, False]},
        },
        "off": {
            "grid": {"model.arch.mixers": [["gsa2", "swa"]], "model.optim.lr": [0.5]},
            "set": {"model.optim.lr": 0.4},
        },
    }
    more = {"base": ["tiny.yaml", project.write("second.yaml", "data: {seq_len: 7, batch_size: 7}")]}
    more |= {"set": {"data.seq_len": 8, "model.optim.lr": 0.2, "model.optim.z_loss": 0.2}}
    more |= {"sizes": {"small": {"model.optim.lr": 0.3}, "big": {"model.arch.d_model": 32, "seeds": [5]}}}
    planned = plan(project, arms, **more)
    assert (list(planned["arms"]), planned["runs"]) == (
        ["control", "tide-2-true", "tide-2-false", "off-gsa2+swa-0.5"],
        12,
    )
    configs = [arm["config"] for arm in planned["arms"].values()]
    assert [config["model"]["optim"]["lr"] for config in configs] == [0.3, 0.4, 0.4, 0.5]
    data, model = configs[0]["data"], configs[0]["model"]
    assert (data["seq_len"], data["batch_size"], model["optim"]["warmup"], model["arch"]["tide"]["banks"]) == (
        8,
        7,
        0.03,
        0,
    )
    assert model["arch"]["mlp_hidden"] % 2 == 0 and set(QUANTITIES) < set(planned["arms"]["control"])

    big = plan(project, arms, "--size", "big", **more)
    assert (big["runs"], big["arms"]["control"]["config"]["model"]["arch"]["d_model"]) == (4, 32)


def test_equal_arms_run_once_and_a_vacuous_control_says_so(project):
    arms = {"dense": None, "spelt-out": {"set": {MLP: 344, "trainer.devices": 2}}, "tide": TIDE}
    arms["same-flops"] = {"match": match("flops_per_token", MLP)}
    outcome = project("plan", study(project, arms, tune={"trials": 4, "space": LR}))
    assert "21 runs" in outcome.out and "spelt-out resolves to the same config as dense" in outcome.out
    assert "same-flops is a vacuous control" in outcome.out and "gap closed" in outcome.out


def test_planning_reads_no_data_and_writes_nothing(project):
    absent = {"data.source": "hf:absent/absent", "data.tokenizer": "absent/absent", "model.arch.vocab_size": 1000}
    assert plan(project, {"dense": {}}, set=absent)["arms"]["dense"]["lookup_params"] == 128_000
    assert not (project.folder.parent / "cache").exists()


@pytest.mark.parametrize(
    ("arms", "more", "words"),
    [
        ({}, {}, ["arms"]),
        ({"a": {}}, {"seed": [1]}, ["Did you mean"]),
        ({"a": {}}, {"seeds": [1, 1]}, ["seeds", "twice"]),
        ({"a": {}}, {"seeds": 3}, ["seeds", "a list"]),
        ({"dense": {}}, {"baseline": "dens"}, ["baseline", "Did you mean dense?"]),
        ({"a": {}}, {"base": "absent.yaml"}, ["absent.yaml"]),
        ({"a": {}}, {"metric": "test/los"}, ["Did you mean test/loss?"]),
        ({"a": {}}, {"set": {"trainer.limit_test_batches": 0}}, ["no run would log test/loss"]),
        ({"a": {}}, {"set": {"trainer.logger": False}}, ["trainer.logger"]),
        ({"a": {}}, {"sizes": {"s": {"model.arch.dmodel": 3}}}, ["size s", "d_model"]),
        ({"a": {BANKS: 2}}, {}, ["arms.a.model.arch.tide.banks", "unknown key"]),
        ({"a": {"set": {"model.arch.tide.bank": 2}}}, {}, ["arm a", "Did you mean banks?"]),
        ({"a": {"set": {"seed_everything": 2}}}, {}, ["seeds"]),
        ({"a": {"set": {"model.arch.tide.null_bank": False}}}, {}, ["null_bank has no effect"]),
        ({"a": {"grid": {"model.arch.gsa2.slots": [8, 16]}}}, {}, ["arm a-8", "slots has no effect"]),
        ({"a": {"grid": {BANKS: [2, -1]}}}, {}, ["arm a--1", "at least 0"]),
        ({"a": {"grid": {BANKS: [2]}}, "a-2": {}}, {}, ["two arms are called a-2"]),
        ({"a": {"grid": {key: [*range(1, 99)] for key in (BANKS, MLP, "data.seq_len")}}}, {}, ["at most 10,000"]),
        ({"a": {"match": match("params", MLP, "tid")}, "tide": TIDE}, {}, ["Did you mean tide?"]),
        ({"a": {"match": match("flops", MLP)}, "tide": TIDE}, {}, ["arms.a.match.equal", "flops_per_token"]),
        ({"a": {"match": match("params", "model.optim.lr")}, "tide": TIDE}, {}, ["not a whole-number"]),
        ({"a": {"match": match("params", "trainer.max_steps")}, "tide": TIDE}, {}, ["does not move it"]),
        (
            {"a": {"match": match("params", "model.arch.n_layers")}, "tide": TIDE},
            {},
            ["14 gives", "15 gives", "16 gives"],
        ),
        ({"a": {"match": match("params", MLP, "b")}, "b": {"match": match("params", MLP, "a")}}, {}, ["a → b → a"]),
        ({"a": {}}, {"tune": {"space": {"model.optim.rl": {"choices": [1]}}}}, ["tune.space", "model.optim.rl"]),
        ({"a": {}}, {"tune": {"space": {"model.optim.lr": {"low": 0, "high": 1, "log": True}}}}, ["above 0"]),
        ({"a": {}}, {"tune": {"space": {"model.optim.warmup": {"low": 0, "high": 9}}}}, ["at most 1"]),
        ({"a": {}}, {"tune": {"space": {"data.batch_size": {"choices": [8, 16]}}}}, ["changes a's costs"]),
        ({"a": {}}, {"tune": {"space": LR, "metric": "test/loss"}}, ["test split"]),
        ({"a": {}}, {"tune": {"space": {"model.arch.gsa2.scaling": {"choices": ["key"]}}}}, ["no effect on any"]),
        ({"a": {}}, {"tune": {"space": {"trainer.limit_val_batches": {"choices": [1, 2]}}}}, ["cannot be tuned"]),
        ({"a": {"match": match("params", "model.arch.vocab_size")}, "tide": TIDE}, {}, ["only adds unused rows"]),
        ({"a": {}}, {"set": {"trainer.max_time": "10m"}}, ["DD:HH:MM:SS"]),
        ({"a": {}}, {"tune": {"space": LR, "seed": 1}}, ["one of the final seeds"]),
        ({"a": {"set": {"model.optim.lr": 0.1}}}, {"tune": {"space": LR}}, ["also in tune.space"]),
    ],
)
@pytest.mark.parametrize("command", ["plan", "sweep"])
def test_a_mistake_in_a_study_exits_2_and_is_named(project, command, arms, more, words):
    message = project.refused(command, study(project, arms, **more))
    assert all(word in message for word in ["study.yaml", *words]), message


def test_an_unknown_size_is_named(project):
    assert "Did you mean paper?" in project.refused(
        "plan", study(project, {"a": {}}, sizes={"paper": {}}), "--size", "papr"
    )


def test_an_arm_that_cannot_fit_is_warned_of(project):
    llama = {"d_model": 2048, "n_layers": 16, "n_heads": 32, "n_kv_heads": 8, "mlp_hidden": 8192, "vocab_size": 128_256}
    settings = {"model.arch": llama, "data.micro_batch_size": 1, "trainer": {"devices": 8, "precision": "bf16-mixed"}}
    settings["model.recipe"] = "classic"
    planned = plan(project, {"dense": {}, "tide": {"set": {BANKS: 24}}}, "--device-gb", 80, set=settings)
    tide = planned["arms"]["tide"]
    assert tide["memory_bytes"]["optimiser"] == 8 * tide["params"] and tide["memory_bytes"]["total"] > 100e9
    assert [warning.split()[0] for warning in planned["warnings"]] == ["tide"]
    assert planned["total_flops"] == 6 * sum(arm["train_flops"] for arm in planned["arms"].values())


@pytest.mark.parametrize("mixer", ["attention", "gsa2", "mamba3"])
def test_the_activation_estimate_is_near_what_a_real_pass_saves(project, mixer):
    arms = {"a": {"set": {"model.arch.mixers": [mixer], "model.recipe": "classic"}}}
    (arm,) = make_plan(
        read_study(project.folder / study(project, arms, set={"data.tokenizer": "bytes", "data.batch_size": 2}))
    ).arms.values()
    model, ids, saved = lit_tidegsa.build(arm.config.model.arch.to_dict()), torch.zeros(2, 256, dtype=torch.long), {}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        objective(model, ids, ids)
    real = sum(storage.nbytes() for storage in saved.values()) - 4 * arm.costs["matrix_params"]
    assert estimates.memory(arm, on_gpu=False).activations == pytest.approx(real, rel=0.25)


def test_timing_gives_hours_for_every_run(project):
    planned = plan(project, {"a": {}, "tide": TIDE}, "--time", base="tiny.yaml")
    assert (
        planned["hours"] == pytest.approx(6 * sum(arm["run_hours"] for arm in planned["arms"].values()))
        and planned["hours"] > 0
    )


def test_of_four_matches_the_one_that_cannot_be_met_is_blamed(project):
    small = {"model.arch.d_model": 32, "model.arch.n_layers": 1, "model.arch.n_heads": 2}
    varied = {"state_size": VALUE, "lookup_params": "model.arch.tide.bank_dim", "params": MLP}
    matches = [match(*pair, tolerance=0.1) for pair in (*varied.items(), ("train_flops", "trainer.max_steps"))]
    arms = {
        "tide": {"set": {"model.arch.mixers": ["gsa2"], BANKS: 2}},
        "control": {"set": {"model.arch.mixers": ["gdn2"], BANKS: 1}, "match": matches},
    }
    message = project.refused("plan", study(project, arms, set=small | {"data.tokenizer": "bytes"}))
    # GSA2 holds 128 · (16 + 16) numbers per head, and gdn2 16 · value_dim.
    assert message.count("cannot match") == 1 and "cannot match tide's params" in message
    assert f"the match on state_size takes {VALUE} to 256" in message
