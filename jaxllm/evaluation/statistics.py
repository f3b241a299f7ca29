"""Estimates and their uncertainty."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax.typing import ArrayLike
from scipy.special import ndtri, stdtrit

DIGITS = 6  # decimals in a summary
_UPPER = 0.975  # the quantile that ends a 95% interval
_ROUNDING = 1e-9  # An error below this is that of equal shares.


@dataclass
class Mean:
    """A mean and its standard error, from values that come a part at a time."""

    count: int = 0
    value: float = 0.0
    squares: float = 0.0  # of the deviations from `value`

    def add(self, part: ArrayLike | Sequence[float]) -> "Mean":
        values = np.asarray(part, np.float64)
        mean = math.fsum(values) / len(values)  # fsum has no order, so no machine differs
        gap, share = mean - self.value, len(values) / (self.count + len(values))
        self.squares += math.fsum((values - mean) ** 2) + gap * gap * self.count * share
        self.value += gap * share
        self.count += len(values)
        return self

    @property
    def error(self) -> float | None:
        """Unknown while there is only one value."""
        return math.sqrt(self.squares / (self.count - 1) / self.count) if self.count > 1 else None


def estimate(values: Sequence[float], paired: bool = False, shares: bool = True) -> dict[str, Any]:
    """The mean, its standard error and its 95% interval, as a summary holds them.

    The values are items' scores, or their `paired` differences. Scores that are not `shares` from
    0 to 1 get Student's interval, and the mark `unbounded`.
    """
    mean = Mean().add(values)
    if shares := shares and -paired <= min(values) <= max(values) <= 1:
        interval = difference_interval(mean) if paired else share_interval(mean)
    else:
        reach = _student(mean) * mean.error if mean.error else 0.0
        interval = mean.value - reach, mean.value + reach
    return {
        "mean": round(mean.value, DIGITS),
        "error": mean.error and round(mean.error, DIGITS),
        "interval": [round(end, DIGITS) for end in interval],
    } | ({} if shares else {"unbounded": True})


def paired_gap(first: float, second: float) -> float:
    """The second less the first. Equal means of other terms may differ in their last bits."""
    return 0.0 if math.isclose(first, second, rel_tol=1e-12) else second - first


def share_interval(mean: Mean) -> tuple[float, float]:
    """Wilson's 95% interval for the mean of values from 0 to 1.

    Values in between vary less than 0s and 1s do, and so count as a larger number of those: less
    so when they are few, since their variance is then uncertain.
    """
    p, z, size = mean.value, float(ndtri(_UPPER)), float(mean.count)
    if mean.error and mean.error > _ROUNDING:
        size = max(size, p * (1 - p) * (z / _student(mean) / mean.error) ** 2)
    centre = p + z * z / (2 * size)
    reach = z * math.sqrt(p * (1 - p) / size + (z / (2 * size)) ** 2)
    scale = 1 + z * z / size
    return max(0.0, (centre - reach) / scale), min(1.0, (centre + reach) / scale)


def difference_interval(mean: Mean) -> tuple[float, float]:
    """Student's 95% interval for the mean of paired differences from -1 to 1."""
    if not mean.error or mean.error <= _ROUNDING:
        # All are alike: bound the share of others that could have been missed.
        missed = 1 - (1 - _UPPER) ** (1 / mean.count)
        return mean.value - missed * (1 + mean.value), mean.value + missed * (1 - mean.value)
    reach = _student(mean) * mean.error
    return max(-1.0, mean.value - reach), min(1.0, mean.value + reach)


def pass_at(k: int, correct: int, samples: int) -> float:
    """The chance that `k` of the samples, drawn without replacement, include a correct one."""
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)


def best_of(k: int, scores: Sequence[float]) -> float:
    """The expected best score among `k` of the samples. For scores of 0 and 1 it is pass@k."""
    ranked = sorted(scores)
    rises = (
        (high - low) * pass_at(k, len(ranked) - place, len(ranked))
        for place, (low, high) in enumerate(itertools.pairwise(ranked), 1)
        if high > low
    )
    return min(ranked[0] + math.fsum(rises), ranked[-1])


def _student(mean: Mean) -> float:
    return float(stdtrit(mean.count - 1, _UPPER))
