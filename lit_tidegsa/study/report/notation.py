"""How a report writes numbers and users' names."""

import hashlib
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from lit_tidegsa.study.arms import value_label
from lit_tidegsa.study.results import Results
from lit_tidegsa.study.stats import ALPHA
from lit_tidegsa.util.console import printable

MISSING = "-"
COST_TOLERANCE = 0.01
"""Costs that are this close count as equal."""
QUANTITIES = {
    "params": "params",
    "lookup_params": "lookup params",
    "matrix_params": "matrix params",
    "flops_per_token": "FLOPs/token",
    "train_flops": "train FLOPs",
    "state_size": "state",
}


@dataclass(frozen=True)
class Digits:
    """Writes every value of one metric to the same decimal place."""

    decimals: int | None
    """The number of decimal places, or None if the values are too large or too small for fixed point."""

    @classmethod
    def of(cls, *sizes: Results) -> Self:
        """Chooses the decimal places for these results.

        They show two digits of the narrowest spread, as long as the largest value gets four to seven significant
        digits.
        """
        arms = [arm for results in sizes for arm in results.arms.values()]
        largest = max((abs(value) for arm in arms for value in arm.values.values()), default=0) or 1
        if not 1e-3 <= largest < 1e7:
            return cls(None)
        tests = [one for results in sizes for one in (*results.comparisons, *results.effects)]
        intervals = [one.finding.ci for one in tests if one.finding.ci]
        spreads = [(high - low) / 2 for low, high in intervals] + [arm.deviation for arm in arms if arm.deviation]
        leading = math.floor(math.log10(largest))
        wanted = 1 - math.floor(math.log10(min(filter(None, spreads), default=largest)))
        return cls(max(0, 3 - leading, min(wanted, 6 - leading)))

    def plain(self, value: float | None, sign: str = "") -> str:
        if value is None:
            return MISSING
        if self.decimals is None:
            return f"{value:{sign}.3e}" if value else "0"
        if value and not round(value, self.decimals):  # It would read as exactly zero.
            return f"{value:{sign}.0e}"
        return f"{value:{sign if value else ''}.{self.decimals}f}"

    def signed(self, value: float | None) -> str:
        return self.plain(value, "+")

    def interval(self, ends: tuple[float, float] | None) -> str:
        return f"[{self.signed(ends[0])}, {self.signed(ends[1])}]" if ends else MISSING


def p_value(p: float | None) -> str:
    if p is None:
        return MISSING
    if p < 0.001:
        return "<0.001"
    return f"<{ALPHA}" if p < ALPHA <= round(p, 3) else f"{p:.3f}"


def ratio(value: float | None) -> str:
    """Formats the ratio of two costs as a percentage or a factor. Only exactly equal costs read as `same`."""
    if value is None:
        return "up from 0"
    if value == 1:
        return "same"
    if abs(value - 1) >= 0.0995:
        return f"×{factor(value)}"
    percent = 100 * (value - 1)
    return f"{percent:+.{max(1, -math.floor(math.log10(abs(percent))))}f}%"


def factor(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")


def short_exponent(text: str) -> str:
    """Writes a formatted number such as 1e+09 as 1e9."""
    return text.replace("e+0", "e").replace("e+", "e")


def setting(value: Any) -> str:
    return f"{value:.3g}" if isinstance(value, float) else printable(value_label(value))


def short_key(key: str) -> str:
    """Returns a config key without a common prefix such as `model.arch.`."""
    return re.sub(r"^(model\.(arch|optim)|model|trainer)\.", "", key)


def settings(values: Mapping[str, Any]) -> str:
    """Formats settings as `name=value`. The name is the last part of the key, unless two would then be equal."""
    short = [key.rpartition(".")[2] for key in values]
    names = short if len(set(short)) == len(short) else list(values)
    return ", ".join(f"{name}={setting(value)}" for name, value in zip(names, values.values(), strict=True))


def listed(items: Iterable[str]) -> str:
    *others, last = items
    return f"{', '.join(others)} and {last}" if others else last


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def seeds_note(done: int, results: Results) -> str:
    """Returns a note such as " (2 of 3 seeds)", or an empty string if no seed is missing.

    A test that a look has stopped lacks no seed, so its note is only the count.
    """
    planned = len(results.plan.study.spec.seeds)
    if done in results.looks[:-1]:
        return f" ({done} seeds)"
    return "" if done == planned else f" ({done} of {planned} seeds)"


def file_name(*parts: str) -> str:
    """Joins the parts into a readable file name that is safe on any file system, and differs for different parts."""
    words = [re.sub(r"[^a-z0-9]+", "-", part.lower()).strip("-")[:40] for part in parts]
    return "-".join([*filter(None, words), hashlib.sha256(ascii(parts).encode()).hexdigest()[:6]])
