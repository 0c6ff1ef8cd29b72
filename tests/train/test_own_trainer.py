"""`LanguageModel` and `TextData` under a plain Trainer, held against `lightning fit`."""

import csv
import subprocess
import sys
from pathlib import Path

import lightning
import pytest
import torch
import yaml
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint, StochasticWeightAveraging
from lightning.pytorch.loggers import CSVLogger

import lit_tidegsa
from lit_tidegsa import LanguageModel, TextData
from lit_tidegsa.evaluate.loading import open_subject
from lit_tidegsa.evaluate.probes.bench import Bench
from lit_tidegsa.util.errors import UserError

BANKS = "--model.arch.tide.banks=2"
QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}


def parts(seed=0, optim=None, **data):
    config = yaml.safe_load(Path("tiny.yaml").read_text())
    arch = config["model"]["arch"] | {"vocab_size": 257, "tide": {"banks": 2}}
    return LanguageModel(arch=arch, optim=optim, seed=seed), TextData(**config["data"] | {"seed": seed} | data)


def trainer(**settings):
    return lightning.Trainer(**QUIET | {"max_steps": 8, "gradient_clip_val": 1.0} | settings)


def test_a_plain_trainer_gives_the_loss_of_the_command_and_a_checkpoint_that_opens(project):
    expected = project.fit(BANKS, "--seed_everything=3").metrics
    (module, data), own = parts(seed=3, micro_batch_size=2), trainer()
    own.fit(module, data)
    assert own.callback_metrics["val/loss"].item() == pytest.approx(expected["val/loss"], abs=1e-5)
    assert own.test(module, data, verbose=False)[0]["test/loss"] == pytest.approx(expected["test/loss"], abs=1e-5)
    assert own.validate(module, data, verbose=False)[0]["val/bpb"] == pytest.approx(expected["val/bpb"], abs=1e-5)

    path, ids = own.checkpoint_callback.best_model_path, torch.tensor([[1, 2, 3]])
    loaded = LanguageModel.load_from_checkpoint(path)
    assert torch.equal(loaded(ids), module(ids)) and torch.equal(lit_tidegsa.load(path)(ids), module(ids))
    assert trainer().test(loaded, data, verbose=False)[0]["test/loss"] == pytest.approx(expected["test/loss"], abs=1e-5)
    assert project("test", "--ckpt_path", path).code == 0
    assert project.runs()[-1].metrics["test/loss"] == pytest.approx(expected["test/loss"], abs=1e-5)
    with pytest.raises(UserError, match="another tokenizer"):
        trainer().test(loaded, parts(tokenizer="bpe:257")[1])


def test_the_probe_of_updates_replays_the_batches_of_the_datas_own_seed(project):
    batches = []
    watch = LambdaCallback(on_train_batch_start=lambda trainer, module, batch, index: batches.append(batch))
    data, own = parts(seed=2**32 - 1)[1], trainer(max_steps=1, callbacks=[watch])
    own.fit(parts()[0], data)
    path, read = own.checkpoint_callback.best_model_path, batches[0].inputs.unique()
    assert project("export", path, "exported").code == 0
    for name in (path, "exported"):
        subject = open_subject(name)
        share = Bench(subject).measure("updates").metrics["steps"]
        assert subject.data_seed == 2**32 - 1 and share == pytest.approx(
            len(read) / int(subject.token_counts.count_nonzero())
        )


def test_a_checkpoint_of_the_command_loads_as_a_module(project):
    run = project.fit(BANKS)
    module = LanguageModel.load_from_checkpoint(project.checkpoint(run), optim={"lr": 1e-4})
    found = trainer().test(module, parts()[1], verbose=False)[0]
    assert found["test/loss_common"] == pytest.approx(run.metrics["test/loss_common"], abs=1e-6)
    (own := trainer(max_steps=2)).fit(module, parts()[1])
    tuned = LanguageModel.load_from_checkpoint(own.checkpoint_callback.best_model_path).config.model
    assert tuned.optim.lr == 1e-4 and tuned.start.source == str(project.checkpoint(run))
    with pytest.raises(UserError, match="d_model is 16"):
        LanguageModel.load_from_checkpoint(project.checkpoint(run), arch={"d_model": 32})


def test_stock_loggers_and_callbacks_see_the_metrics_and_the_schedule_follows_max_steps(project):
    logger, best = CSVLogger("csv"), ModelCheckpoint("best", monitor="train/loss", every_n_train_steps=1)
    callbacks = [best, EarlyStopping("val/loss")]
    trainer(max_steps=20, logger=logger, log_every_n_steps=1, val_check_interval=0.5, callbacks=callbacks).fit(*parts())
    with Path(logger.log_dir, "metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [int(row["step"]) for row in rows if row["val/loss"]] == [10, 20]
    rates = [float(row["train/lr"]) for row in rows if row["train/lr"]]
    assert len(rates) == 20 and rates == sorted(rates, reverse=True) and rates[-6] == pytest.approx(0.008)
    assert best.best_model_score.item() == pytest.approx(min(float(row["train/loss"] or "inf") for row in rows))


def test_a_resume_equals_an_unbroken_run_and_refuses_other_settings(project):
    (whole, data), every = parts(), ModelCheckpoint("all", "{step}", every_n_train_steps=3, save_top_k=-1)
    trainer(callbacks=[every], val_check_interval=3).fit(whole, data)
    resumed, data = parts()
    trainer(val_check_interval=3).fit(resumed, data, ckpt_path="all/step=3.ckpt")
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)
    with pytest.raises(UserError, match="weight_decay"):
        trainer().fit(*parts(optim={"weight_decay": 0}), ckpt_path="all/step=3.ckpt")
    with pytest.raises(UserError, match="seed of its TextData"):
        trainer().fit(parts()[0], parts(seed=1)[1], ckpt_path="all/step=3.ckpt")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"max_steps": -1, "max_epochs": 2}, "max_steps: is required"),
        ({"accumulate_grad_batches": 2}, "micro_batch_size"),
        ({"limit_train_batches": 1}, "limit_train_batches"),
        ({"overfit_batches": 2}, "overfit_batches"),
        ({"check_val_every_n_epoch": 2}, "val_check_interval"),
        ({"callbacks": [StochasticWeightAveraging(0.01)]}, "epoch"),
        ({"callbacks": [EarlyStopping("val_loss")]}, "val/loss"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(project, settings, words):
    with pytest.raises(UserError, match=words):
        trainer(**settings).fit(*parts())


def test_mistakes_in_the_arguments_are_named(project):
    with pytest.raises(UserError, match="Did you mean seq_len"):
        TextData(seqlen=8)
    with pytest.raises(UserError, match="vocab_size"):
        LanguageModel(arch={"d_model": 16})
    with pytest.raises(UserError, match="smaller than the 257 ids"):
        trainer().fit(LanguageModel(arch={"vocab_size": 99, "d_model": 8, "n_layers": 1}), parts()[1])
    with pytest.raises(UserError, match="TextData"):
        trainer().fit(parts()[0], parts()[1].train_dataloader())
    trainer(fast_dev_run=True).fit(*parts(source=Path("corpus.jsonl")))


SCRIPT = """
import sys, lightning, yaml
from lit_tidegsa import LanguageModel, TextData
config = yaml.safe_load(open("tiny.yaml"))
module = LanguageModel(arch=config["model"]["arch"] | {"vocab_size": 257, "tide": {"banks": 2}})
data = TextData(**config["data"], micro_batch_size=2)
trainer = lightning.Trainer(max_steps=8, gradient_clip_val=1.0, accelerator="cpu", devices=2, strategy=sys.argv[1])
trainer.fit(module, data)
loss = trainer.test(module, data)[0]["test/loss"]
if trainer.is_global_zero:
    open("loss.txt", "w").write(str(loss))
"""


@pytest.mark.parametrize("strategy", ["ddp", "ddp_notebook"])
def test_two_ranks_in_a_script_or_a_notebook_give_the_loss_of_the_command(project, strategy):
    done = subprocess.run(
        [sys.executable, project.write("script.py", SCRIPT), strategy], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert float(Path("loss.txt").read_text()) == pytest.approx(project.fit(BANKS).metrics["test/loss"], abs=1e-4)


def test_a_fit_that_was_interrupted_inside_a_step_leaves_no_stale_weights_to_the_next(project):
    def fitted(module):
        own = trainer(max_steps=2, precision="bf16-mixed", limit_val_batches=0, enable_checkpointing=False)
        own.fit(module, parts()[1])
        return module.state_dict()

    module, data = parts(micro_batch_size=2)
    hook = module.decoder.norm.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        trainer(precision="bf16-mixed", num_sanity_val_steps=0).fit(module, data)
    hook.remove()
    torch.testing.assert_close(fitted(module), fitted(parts()[0]), atol=0, rtol=0)
