"""The settings under `model.arch`."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from lit_tidegsa.nn.parts.kinds import MEMORY, MIXER, MLP, Named
from lit_tidegsa.nn.recipes import ARCH_RECIPES, DEFAULT_RECIPE, Recipe
from lit_tidegsa.util.errors import SettingError
from lit_tidegsa.util.schema import Section, bounded

Init = Literal["fan_in", "normal"]
Rule = Literal["delta2", "oja2"]
Gates = Literal["decoupled", "coupled"]

# Far above any real model, and low enough that PyTorch can count the bytes of every parameter.
_WIDEST, _MOST_ROWS, _MOST_HEADS = 2**20, 2**24, 2**14
_WITH_CONV = {"gsa2", "gsa", "gdn2", "oja2"}


@dataclass(frozen=True)
class RopeScalingConfig(Section):
    """Llama 3.1's scaling of rotary positions, which lowers the low frequencies to extend the context."""

    factor: float = bounded(1.0, least=1)
    """The divisor of the lowest frequencies. 1 turns the scaling off."""
    context: int = bounded(8192, least=1, most=_MOST_ROWS)
    """The length that the model was trained at before it was scaled."""
    low_freq_factor: float = bounded(1.0, above=0)
    """A frequency with fewer rotations than this in `context` tokens is divided by `factor`."""
    high_freq_factor: float = bounded(4.0, above=0)
    """A frequency with more rotations than this is unchanged. Those in between are interpolated."""

    def check(self) -> None:
        if self.high_freq_factor <= self.low_freq_factor:
            raise SettingError("high_freq_factor", f"must be above low_freq_factor, which is {self.low_freq_factor}")


@dataclass(frozen=True)
class TideConfig(Section):
    """TIDE: token-memory banks routed into the layers."""

    banks: int = bounded(0, least=0, most=1024)
    """K, the number of banks. 0 turns TIDE off."""
    bank_dim: int | None = bounded(None, least=1, most=_MOST_ROWS)
    """Width of a bank; d_model by default. Any other width gives each injecting layer a linear map to d_model."""
    null_bank: bool = True
    """Let the router choose a bank of zeros."""
    router: Literal["context", "static", "uniform"] = "context"
    """How the banks are weighted: by the hidden state, by one learned vector per layer, or equally."""
    router_bias: bool = False
    """Give the context router a bias."""
    tables: Literal["own", "input"] = "own"
    """Whether each bank has its own table, or reads the input embedding."""
    layers: tuple[int, ...] | None = bounded(None, least=0)
    """The layers that receive the memory, counted from 0; all by default."""


@dataclass(frozen=True)
class Gsa2Config(Section):
    """The gsa2 mixer. The gsa, gdn2 and oja2 mixers also read some of these keys."""

    slots: int = bounded(128, least=1, most=_WIDEST)
    """M, the number of slots per head."""
    key_dim: int | None = bounded(None, least=1, most=_WIDEST)
    """Size of a query and a key; head_dim by default."""
    value_dim: int | None = bounded(None, least=1, most=_WIDEST)
    """Size of a value; head_dim by default."""
    code_rank: int | None = bounded(None, least=1, most=_WIDEST)
    """Rank of the slot code's projection; key_dim by default."""
    key_rule: Rule = "oja2"
    """The update rule of stage 1, the key memory."""
    value_rule: Rule = "delta2"
    """The update rule of stage 2, the value memory."""
    key_gates: Gates = "decoupled"
    """Separate erase and write gates per channel, or one gate per head for both, in stage 1 and the oja2 mixer."""
    value_gates: Gates = "decoupled"
    """Separate erase and write gates per channel, or one gate per head for both, in stage 2 and the gdn2 mixer."""
    activation: Literal["silu", "softmax", "identity"] = "silu"
    """The activation function between the two stages."""
    scaling: Literal["both", "key", "value", "none"] = "both"
    """The stages whose query is divided by the square root of its size."""
    readout_norm: bool = True
    """L2-normalise stage 2's query."""
    key_decay_init: Literal["slow", "fast"] = "slow"
    """How quickly stage 1 forgets at the start of training."""
    output: Literal["sigmoid_gate", "silu_gate", "head_norm", "silu_norm"] = "sigmoid_gate"
    """What precedes the output projection: a norm per head with a sigmoid gate, a SiLU gate or no gate; or SiLU and
    then one norm over all heads."""


@dataclass(frozen=True)
class Gdn2Config(Section):
    """The settings that turn the gdn2 mixer into Gated DeltaNet, DeltaNet or GLA."""

    decay: Literal["channel", "head", "none"] = "channel"
    """One decay per key channel, one per head as in Gated DeltaNet, or none as in DeltaNet."""
    erase: bool = True
    """Use the erase and write gates. Without them, the memory erases nothing and writes everything, as in GLA."""
    negative_eigenvalues: bool = False
    """Double the erase gate, so that it lies in (0, 2). A coupled write gate is doubled with it."""


@dataclass(frozen=True)
class Mamba3Config(Section):
    """Mamba-3 MIMO."""

    state_dim: int = bounded(128, least=4, most=_WIDEST)
    """N, the size of B and C. Vary it to match another arm's state size."""
    head_dim: int = bounded(64, least=1, most=_WIDEST)
    """P, the size of a head."""
    expand: int = bounded(2, least=1, most=256)
    """The inner width as a multiple of d_model. It is rounded to a whole number of heads."""
    rank: int = bounded(4, least=1, most=256)
    """R, the MIMO rank: the number of writes and reads per token."""
    output_norm: bool = False
    """Apply RMSNorm to each head's reads, before the gate."""


@dataclass(frozen=True)
class ArchConfig(Section):
    """The architecture."""

    open_blocks = ("mixer_options", "mlp_options", "memory_options")

    vocab_size: int | None = bounded(None, least=1, most=_MOST_ROWS)
    """Size of the vocabulary; the tokenizer's by default. It may be larger than that, but never smaller."""
    d_model: int = bounded(128, least=1, most=_WIDEST)
    """Width of the residual stream."""
    n_layers: int = bounded(4, least=1, most=1024)
    """Number of layers."""
    n_heads: int = bounded(4, least=1, most=_MOST_HEADS)
    """Number of heads in every mixer except mamba3."""
    n_kv_heads: int | None = bounded(None, least=1, most=_MOST_HEADS)
    """Number of key and value heads in attention; n_heads by default."""
    head_dim: int | None = bounded(None, least=1, most=_WIDEST)
    """Size of a head; d_model / n_heads by default."""
    mlp_hidden: int | None = bounded(None, least=1, most=_MOST_ROWS)
    """Width of the MLP; by default 4 d_model for relu2 and gelu, and else the multiple of 8 nearest to 8/3 d_model."""
    mlp: str = "swiglu"
    """The MLP: swiglu, relu2, gelu or an import path."""
    memories: tuple[str, ...] = ()
    """Token memories besides TIDE: x0, value-embeddings, per-layer, bigram or import paths."""
    mixers: tuple[str, ...] = ("attention",)
    """The pattern of mixers, repeated over depth: attention, swa, gsa2, gdn2, oja2, gsa, mamba3 or an import path."""
    short_conv: bool | None = None
    """A causal convolution of width 4 in every mixer, or in none. By default only gsa2, gsa, gdn2 and oja2 have one."""
    window: int = bounded(2048, least=1)
    """Window of sliding-window attention (swa), in tokens, including the current one."""
    positions: Literal["rope", "none"] = "rope"
    """Rotary positions in attention and swa, or none."""
    rope_theta: float = bounded(10000.0, above=0)
    """Base of the rotary position angles in attention and swa."""
    tie_embeddings: bool = False
    """Use the input embedding as the output head."""
    init: Init | None = None
    """The initialisation: fan_in, with output projections at zero, or normal(0.02). The recipe decides by default."""
    embedding_norm: bool | None = None
    """Apply RMSNorm to the input embedding. The recipe decides by default."""
    qk_norm: bool | None = None
    """Apply RMSNorm to each query and key in attention and swa. The recipe decides by default."""
    norm_eps: float = bounded(1e-6, above=0)
    """The epsilon of every RMSNorm."""
    rope_scaling: RopeScalingConfig = field(default_factory=RopeScalingConfig)
    tide: TideConfig = field(default_factory=TideConfig)
    gsa2: Gsa2Config = field(default_factory=Gsa2Config)
    gdn2: Gdn2Config = field(default_factory=Gdn2Config)
    mamba3: Mamba3Config = field(default_factory=Mamba3Config)
    mixer_options: dict[str, Any] = field(default_factory=dict, hash=False)
    """The options of the mixers named by import path."""
    mlp_options: dict[str, Any] = field(default_factory=dict, hash=False)
    """The options of an MLP named by import path."""
    memory_options: dict[str, Any] = field(default_factory=dict, hash=False)
    """The options of the token memories."""

    def check(self) -> None:
        if not self.mixers:
            raise SettingError("mixers", "needs at least one mixer")
        for part in self.parts:
            part.kind.split(part.name)
        if len({MEMORY.split(name)[1].lower() for name in self.memories}) < len(self.memories):
            raise SettingError("memories", f"needs classes of distinct names, got {list(self.memories)}")
        if len(self.mixers) > self.n_layers:
            raise SettingError("mixers", f"names {len(self.mixers)} mixers, but n_layers is only {self.n_layers}")
        if self.head_dim is None and self.d_model % self.n_heads and set(self.mixers) != {"mamba3"}:
            raise SettingError(
                "n_heads", f"{self.n_heads} does not divide d_model {self.d_model}; change one, or set head_dim"
            )
        if {"attention", "swa"} & set(self.mixers):
            if self.n_heads % self.kv_heads:
                raise SettingError("n_kv_heads", f"{self.kv_heads} does not divide n_heads {self.n_heads}")
            if self.head_size % 2 and self.positions == "rope":
                raise SettingError("head_dim", f"rotary positions need an even head size, got {self.head_size}")
        if "gdn2" in self.mixers and self.gdn2.negative_eigenvalues and not self.gdn2.erase:
            raise SettingError("gdn2.negative_eigenvalues", "doubles the erase gate, so it needs gdn2.erase: true")
        if self.tide.banks:
            self._check_tide()

    def _check_tide(self) -> None:
        layers = self.tide_layers
        if not layers or len(set(layers)) < len(layers) or max(layers) >= self.n_layers:
            raise SettingError(
                "tide.layers", f"must list distinct layers from 0 to {self.n_layers - 1}, got {list(layers)}"
            )
        if self.tide.tables == "input" and self.bank_size != self.d_model:
            raise SettingError("tide.bank_dim", "a bank that reads the input embedding is d_model wide; remove the key")

    @property
    def parts(self) -> list[Named]:
        """Each distinct mixer, the MLP and each token memory."""
        names = {MIXER: dict.fromkeys(self.mixers), MLP: [self.mlp], MEMORY: self.memories}
        return [Named(kind, name) for kind, named in names.items() for name in named]

    @property
    def imported_parts(self) -> list[Named]:
        """The parts that are named by import path."""
        return [part for part in self.parts if part.imported]

    @property
    def part_names(self) -> tuple[str, ...]:
        return tuple(part.name for part in self.parts)

    def mixer_of(self, layer: int) -> str:
        return self.mixers[layer % len(self.mixers)]

    # These properties give each setting's value, with a null replaced by its default.

    @property
    def kv_heads(self) -> int:
        return self.n_kv_heads or self.n_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or max(1, self.d_model // self.n_heads)

    @property
    def mlp_size(self) -> int:
        default = 4 * self.d_model if self.mlp in ("relu2", "gelu") else 8 * max(1, round(self.d_model / 3))
        return self.mlp_hidden or default

    @property
    def bank_size(self) -> int:
        return self.tide.bank_dim or self.d_model

    @property
    def tide_layers(self) -> tuple[int, ...]:
        return tuple(range(self.n_layers) if self.tide.layers is None else sorted(self.tide.layers))

    @property
    def key_size(self) -> int:
        return self.gsa2.key_dim or self.head_size

    @property
    def value_size(self) -> int:
        return self.gsa2.value_dim or self.head_size

    @property
    def code_size(self) -> int:
        return self.gsa2.code_rank or self.key_size

    @property
    def mamba3_heads(self) -> int:
        """expand × d_model / head_dim, to the nearest whole number and at least 1. A half rounds up."""
        size = self.mamba3.head_dim
        return max(1, (2 * self.mamba3.expand * self.d_model + size) // (2 * size))

    def without_idle_conv(self) -> Self:
        """The same architecture with a null `short_conv`, if its value only states what each mixer does by default."""
        idle = all(name in MIXER.built_in and (name in _WITH_CONV) == self.short_conv for name in self.mixers)
        return replace(self, short_conv=None) if idle else self

    def with_recipe(self, recipe: Recipe) -> Self:
        """The same architecture with the recipe's value in place of each null that the recipe decides."""
        if recipe not in ARCH_RECIPES:
            raise SettingError("model.recipe", f"expected {' or '.join(ARCH_RECIPES)}, got {recipe!r}")
        taken = {key: value for key, value in ARCH_RECIPES[recipe].items() if getattr(self, key) is None}
        return replace(self, **taken) if taken else self

    def resolved(self, recipe: Recipe = DEFAULT_RECIPE) -> Self:
        """The same architecture with a value in place of each null, `vocab_size` and `short_conv` aside."""
        return self.with_recipe(recipe).updated(
            {
                "n_kv_heads": self.kv_heads,
                "head_dim": self.head_size,
                "mlp_hidden": self.mlp_size,
                "tide.bank_dim": self.bank_size,
                "tide.layers": self.tide_layers,
                "gsa2.key_dim": self.key_size,
                "gsa2.value_dim": self.value_size,
                "gsa2.code_rank": self.code_size,
            }
        )
