"""What a key means where a stored config or a run's key leaves it out.

The table began as the defaults of the first release, and no entry ever changes. A new setting is appended with the
value that gives the behaviour from before it existed. So a default is free to improve: stored models are read against
this table, and a run's key holds every setting that differs from it.
"""

import dataclasses
import itertools
from typing import Any

from lit_tidegsa.config.run import RunConfig
from lit_tidegsa.nn.config import ArchConfig

ARCH = "model.arch."

WHEN_ABSENT: dict[str, Any] = {
    "seed_everything": 0,
    "model.backend": "auto",
    "model.checkpoint_activations": False,
    "model.compile": False,
    "model.probe_gradients": False,
    "model.arch.vocab_size": None,
    "model.arch.d_model": 128,
    "model.arch.n_layers": 4,
    "model.arch.n_heads": 4,
    "model.arch.n_kv_heads": None,
    "model.arch.head_dim": None,
    "model.arch.mlp_hidden": None,
    "model.arch.mixers": ["attention"],
    "model.arch.window": 2048,
    "model.arch.rope_theta": 10000.0,
    "model.arch.tie_embeddings": False,
    "model.arch.embedding_norm": False,
    "model.arch.norm_eps": 1e-06,
    "model.arch.tide.banks": 0,
    "model.arch.tide.bank_dim": None,
    "model.arch.tide.null_bank": True,
    "model.arch.tide.router": "context",
    "model.arch.tide.router_bias": False,
    "model.arch.tide.tables": "own",
    "model.arch.tide.layers": None,
    "model.arch.gsa2.slots": 128,
    "model.arch.gsa2.key_dim": None,
    "model.arch.gsa2.value_dim": None,
    "model.arch.gsa2.code_rank": None,
    "model.arch.gsa2.key_rule": "oja2",
    "model.arch.gsa2.value_rule": "delta2",
    "model.arch.gsa2.key_gates": "decoupled",
    "model.arch.gsa2.value_gates": "decoupled",
    "model.arch.gsa2.activation": "silu",
    "model.arch.gsa2.scaling": "both",
    "model.arch.gsa2.readout_norm": True,
    "model.arch.gsa2.key_decay_init": "slow",
    "model.arch.mamba3.state_dim": 128,
    "model.arch.mamba3.head_dim": 64,
    "model.arch.mamba3.expand": 2,
    "model.arch.mamba3.rank": 4,
    "model.optim.lr": 0.003,
    "model.optim.betas": [0.9, 0.95],
    "model.optim.weight_decay": 0.1,
    "model.optim.warmup": 0.05,
    "model.optim.min_lr_ratio": 0.1,
    "model.optim.z_loss": 0.0,
    "model.optim.table_rows": "all",
    "model.start.source": None,
    "model.start.fingerprint": None,
    "model.start.bank_gain": 0.0,
    "data.source": "builtin:python",
    "data.tokenizer": "bpe:4096",
    "data.seq_len": 256,
    "data.batch_size": 16,
    "data.micro_batch_size": None,
    "data.text_column": "text",
    "data.text_unit": "file",
    "data.max_tokens": None,
    "data.max_eval_bytes": 4000000,
    "data.task.pairs": 8,
    "data.task.queries": None,
    "data.task.writes": 3,
    "data.task.keys": 64,
    "data.task.values": 64,
    "data.task.noise": 32,
    "data.task.examples": 1000,
    "trainer.max_steps": 500,
    "trainer.accelerator": "auto",
    "trainer.devices": "auto",
    "trainer.num_nodes": 1,
    "trainer.strategy": "auto",
    "trainer.precision": "32-true",
    "trainer.gradient_clip_val": 1.0,
    "trainer.gradient_clip_algorithm": "norm",
    "trainer.val_check_interval": 0.25,
    "trainer.limit_val_batches": None,
    "trainer.limit_test_batches": None,
    "trainer.num_sanity_val_steps": 0,
    "trainer.log_every_n_steps": 10,
    "trainer.min_steps": None,
    "trainer.max_time": None,
    "trainer.fast_dev_run": False,
    "trainer.deterministic": None,
    "trainer.benchmark": None,
    "trainer.detect_anomaly": False,
    "trainer.inference_mode": True,
    "trainer.enable_checkpointing": True,
    "trainer.enable_progress_bar": True,
    "trainer.enable_model_summary": False,
    "trainer.default_root_dir": None,
    "trainer.logger": None,
    "trainer.callbacks": None,
    "trainer.plugins": None,
    "trainer.profiler": None,
    "mlflow.experiment": "tidegsa",
    "mlflow.run_name": None,
    "data.allow_overlap": False,
    "data.held_out": None,
    "model.tf32": True,  # The first release had no TF32. False would orphan its runs on a CPU, where both are alike.
    "model.recipe": "classic",
    "model.arch.init": "normal",
    "model.arch.qk_norm": False,
    "model.arch.positions": "rope",
    "model.arch.rope_scaling.factor": 1.0,
    "model.arch.rope_scaling.context": 8192,
    "model.arch.rope_scaling.low_freq_factor": 1.0,
    "model.arch.rope_scaling.high_freq_factor": 4.0,
    "model.arch.mlp": "swiglu",
    "model.arch.memories": [],
    "model.arch.short_conv": None,
    "model.arch.gsa2.output": "sigmoid_gate",
    "model.arch.gdn2.decay": "channel",
    "model.arch.gdn2.erase": True,
    "model.arch.gdn2.negative_eigenvalues": False,
    "model.arch.mamba3.output_norm": False,
    "model.optim.name": "adamw",
    "model.optim.matrices_only": False,
    "model.optim.schedule": "cosine",
    "model.optim.cooldown": 0.5,
    "model.optim.eps": 1e-08,
    "model.optim.matrix_lr_ratio": 1.0,
    "model.optim.fan_in_limit": 0.0,
    "model.optim.table_lr_ratio": 1.0,
    "model.optim.table_weight_decay": None,  # The same as weight_decay.
    "data.file_format": None,
    "data.token_type": None,
}


# A config that the first release stored or printed states every one of these, and has no recipe.
_FIRST_ARCH_KEYS = {key for key in itertools.takewhile("model.recipe".__ne__, WHEN_ABSENT) if key.startswith(ARCH)}


def implied_recipe(given: dict[str, Any]) -> dict[str, Any]:
    """Returns the recipe of a file that the first release wrote, so that it repeats its run. Other files imply none."""
    return {"model.recipe": WHEN_ABSENT["model.recipe"]} if given.keys() >= _FIRST_ARCH_KEYS else {}


def stored_config(data: Any) -> RunConfig:
    """Reads a run config that any release stored."""
    config = RunConfig.from_dict(WHEN_ABSENT | RunConfig.flatten(data))
    return dataclasses.replace(config, model=config.model.with_recipe())


def stored_arch(data: Any) -> ArchConfig:
    """Reads the architecture of a stored model, ours or another library's."""
    absent = {key.removeprefix(ARCH): value for key, value in WHEN_ABSENT.items() if key.startswith(ARCH)}
    return ArchConfig.from_dict(absent | ArchConfig.flatten(data))
