"""An embedding: the mean, over some of a prompt's tokens, of the values at one point."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

POOLINGS = ("mean", "last")


class Pooling(NamedTuple):
    point: str
    start: int  # the index of the first token that counts. Those before it may come from a cache

    def added(
        self, total: list[float], first: int, values: Float[np.ndarray, "tokens hidden"]
    ) -> list[float]:
        """`total`, plus those that count of the tokens from index `first` on.

        They are added one by one, in float64, so how a prompt was cut up changes no bit.
        """
        sums = np.array(total or np.zeros(values.shape[1]))
        for token in values[max(self.start - first, 0) :]:
            sums += token
        return sums.tolist()

    def mean(
        self, total: list[float], length: int, normalize: bool
    ) -> Float[np.ndarray, " hidden"]:
        divisor = math.sqrt(math.fsum(x * x for x in total)) if normalize else length - self.start
        return (np.array(total) / (divisor or 1)).astype(np.float32)
