"""A score as a function of sums over rows, which makes its bootstrap interval one matrix product."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[np.float64]
Mask = NDArray[np.bool_]

RESAMPLES = 1_000
MAX_BLOCKS = 2_000


@dataclass(frozen=True)
class Tally:
    """Statistics that add up, and the formula that turns their sums into a score."""

    statistics: Array
    """[rows, columns]. A row of zeros takes no part in the score."""
    formula: Callable[[Array], Array]
    """From sums [..., columns] to scores [...]; NaN where there is nothing to score."""

    @classmethod
    def mean(cls, values: ArrayLike, scale: float = 100) -> Tally:
        """The scaled mean of one value a row, leaving out NaNs."""
        column = np.asarray(values, dtype=np.float64)
        statistics = np.column_stack([np.nan_to_num(column), ~np.isnan(column)])
        return cls(statistics, lambda sums: scale * sums[..., 0] / sums[..., 1])

    def spread(self, chosen: Mask) -> Tally:
        """This tally of the chosen rows, laid out over all the rows so that it pairs with another."""
        statistics = np.zeros((len(chosen), self.statistics.shape[1]))
        statistics[chosen] = self.statistics
        return Tally(statistics, self.formula)

    def __sub__(self, other: Tally) -> Tally:
        """The paired difference: a resample draws the same rows for both sides."""
        width = self.statistics.shape[1]
        return Tally(
            np.hstack([self.statistics, other.statistics]),
            lambda sums: self.formula(sums[..., :width]) - other.formula(sums[..., width:]),
        )

    def value(self) -> float | None:
        """The score of all the rows."""
        score = self._score(self.statistics.sum(axis=0))
        return None if np.isnan(score) else float(score)

    def interval(self, seed: int) -> list[float] | None:
        """The 95% percentile bootstrap interval. Many rows are dealt into random blocks, resampled in their place."""
        rows = self.statistics[self.statistics.any(axis=1)]
        if len(rows) < 2 or self.value() is None:
            return None
        if len(rows) > MAX_BLOCKS:
            starts = np.arange(MAX_BLOCKS) * len(rows) // MAX_BLOCKS
            rows = np.add.reduceat(rows[np.random.default_rng(seed).permutation(len(rows))], starts)
        return np.nanpercentile(self._score(_draws(len(rows), seed) @ rows), [2.5, 97.5]).tolist()

    def _score(self, sums: Array) -> Array:
        with np.errstate(divide="ignore", invalid="ignore"):
            return self.formula(sums)


@lru_cache(maxsize=2)
def _draws(rows: int, seed: int) -> Array:
    """How often each resample draws each row: [resamples, rows]."""
    return np.random.default_rng(seed).multinomial(rows, np.full(rows, 1 / rows), RESAMPLES).astype(np.float64)
