"""The two recipes: the values that the null keys of `model.arch` and `model.optim` take.

A recipe never changes, since a stored study names it and not its values. A better one gets a new name.
"""

from typing import Any, Literal

Recipe = Literal["modern", "classic"]
DEFAULT_RECIPE: Recipe = "modern"

ARCH_RECIPES: dict[Recipe, dict[str, Any]] = {
    "classic": {"init": "normal", "embedding_norm": False, "qk_norm": False},
    "modern": {"init": "fan_in", "embedding_norm": True, "qk_norm": True},
}


def optim_recipe(
    recipe: Recipe, d_model: int, name: str | None = None, weight_decay: float | None = None
) -> dict[str, Any]:
    """Returns a recipe's keys of `model.optim`. Some follow the config's own `name` and `weight_decay`."""
    if recipe == "classic":
        return {
            "name": "adamw",
            "schedule": "cosine",
            "lr": 3e-3,
            "betas": [0.9, 0.95],
            "weight_decay": 0.1,
            "matrix_lr_ratio": 1.0,
            "fan_in_limit": 0.0,
            "table_lr_ratio": 1.0,
            "table_weight_decay": 0.1 if weight_decay is None else weight_decay,
            "warmup": 0.05,
            "cooldown": 0.5,
            "min_lr_ratio": 0.1,
        }
    # The best rate falls as 1 / √d_model. Whole halvings keep the rates of nearby widths equal, and on one grid.
    halvings = max(0, (d_model // 64).bit_length() - 1) // 2
    return {
        "name": "muon",
        "schedule": "wsd",
        "lr": 1.6e-2 / 2**halvings,
        "betas": [0.6, 0.99],
        "weight_decay": 0.1,
        "matrix_lr_ratio": 1.0 if name in (None, "muon") else 0.25,  # Steps that are not orthogonal must be smaller.
        "fan_in_limit": 4.0,
        "table_lr_ratio": 20.0,
        "table_weight_decay": 0.0,
        "warmup": 0.03,
        "cooldown": 0.5,
        "min_lr_ratio": 0.0,
    }
