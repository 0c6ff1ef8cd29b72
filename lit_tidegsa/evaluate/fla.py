"""Reading GSA2 models saved by flash-linear-attention (FLA) 0.6.2."""

import json
import re
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from lit_tidegsa.errors import UserError
from lit_tidegsa.nn.config import ArchConfig

# Settings that our layer has no axis for, with the values that it reproduces.
_REQUIRED: dict[str, tuple[Any, ...]] = {
    "model_type": ("gsa2",),
    "level2_axis": ("slot",),
    "attn": (None,),
    "attnres_block_size": (None,),
    "conv_bias": (False,),
    "conv_size": (4,),
    "hidden_act": ("swish", "silu"),
    "oja_lower_bound": (5.0,),
    "oja_out_act": ("silu", "swish", "softmax", "identity", "none"),
    "oja_scale": (None,),
    "gdn_scale": (None,),
    "use_gdn_qk_l2norm_in_kernel": (True,),
    "use_oja_k_l2norm": (True,),
    "use_oja_q_l2norm": (True,),
    "use_short_conv": (True,),
    "use_w_conv": (True,),
    "use_w_l2norm": (True,),
    "w_clip": (None,),
    "w_l2norm_eps": (1e-6,),
    "w_scale": (1.0,),
}

# Applied in order to each of FLA's parameter names.
_RENAMES = {
    r"^model\.": "",
    r"^embeddings": "embedding",
    r"^lm_head": "head",
    r"attn_norm": "mixer_norm",
    r"mlp\.(\w+)_proj": r"mlp.\1",
    r"\.attn\.": ".mixer.",
    r"\.0\.(weight|bias)$": r".down.\1",
    r"\.1\.(weight|bias)$": r".up.\1",
    r"\.([qkv])_proj": r".\1.project",
    r"\.([qkv])_conv1d": r".\1.conv",
    r"\.w_(down|up)": r".code.project.\1",
    r"\.w_conv1d": ".code.conv",
    r"oja_gv_proj": "key_stage.decay.project",
    r"A1_log": "key_stage.decay.log_rate",
    r"dt1_bias": "key_stage.decay.bias",
    r"oja_b_proj": "key_stage.erase",
    r"oja_c_proj": "key_stage.write",
    r"gdn_g_proj": "value_stage.decay.project",
    r"A2_log": "value_stage.decay.log_rate",
    r"dt2_bias": "value_stage.decay.bias",
    r"gdn_b_proj": "value_stage.erase",
    r"gdn_w_proj": "value_stage.write",
    r"\.g_proj": ".gate",
    r"\.o_norm": ".norm",
    r"\.o_proj": ".out",
}


def read_fla(folder: Path) -> tuple[ArchConfig, dict[str, Tensor]]:
    """The architecture and weights in a folder with `config.json` and safetensors files, under our names."""
    try:
        config = json.loads((folder / "config.json").read_bytes())
        for key, allowed in _REQUIRED.items():
            if config.get(key) not in allowed:
                raise UserError(f"{folder}: {key} is {config.get(key)!r}; only {list(allowed)} can be reproduced")
        if config["num_v_heads"] not in (None, config["num_heads"]):
            raise UserError(f"{folder}: num_v_heads differs from num_heads, which cannot be reproduced")
        weights = {_rename(name): tensor for file in _shards(folder) for name, tensor in load_file(file).items()}
        return _architecture(config, weights), weights
    except (OSError, KeyError, AttributeError, UnicodeError, json.JSONDecodeError, SafetensorError) as error:
        raise UserError(f"{folder}: not a flash-linear-attention GSA2 model ({error!r})") from None


def _shards(folder: Path) -> list[Path]:
    whole, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if whole.exists() or not index.exists():
        return [whole]
    return [folder / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]


def _architecture(config: dict[str, Any], weights: dict[str, Tensor]) -> ArchConfig:
    activation = config["oja_out_act"]
    return ArchConfig.from_dict(
        {
            "vocab_size": config["vocab_size"],
            "d_model": config["hidden_size"],
            "n_layers": config["num_hidden_layers"],
            "n_heads": config["num_heads"],
            "head_dim": config["head_dim"],
            "mlp_hidden": len(weights["layers.0.mlp.up.weight"]),
            "mixers": ["gsa2"],
            "tie_embeddings": config.get("tie_word_embeddings", False) and "head.weight" not in weights,
            "norm_eps": config["norm_eps"],
            "gsa2.slots": config["num_slots"] or config["head_dim"],
            "gsa2.value_dim": len(weights["layers.0.mixer.norm.weight"]),
            "gsa2.code_rank": config["w_rank"],
            "gsa2.activation": {"swish": "silu", "none": "identity"}.get(activation, activation),
            "gsa2.key_decay_init": "fast",
        }
    )


def _rename(name: str) -> str:
    for pattern, replacement in _RENAMES.items():
        name = re.sub(pattern, replacement, name)
    return name
