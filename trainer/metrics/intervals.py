"""Statistics over tasks, which are the independent units: one task's samples are correlated."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev

Z = 1.959964


def pass_at(k: int, samples: int, passes: int) -> float:
    """The chance that at least one of k rollouts passes, estimated without bias from `samples` of them."""
    return 1 - math.comb(samples - passes, k) / math.comb(samples, k)


def interval(values: Sequence[float]) -> tuple[float, float] | None:
    """A 95% interval for the mean: Wilson's where every value is 0 or 1, else Student's."""
    count = len(values)
    if count < 2:
        return None
    mean = fmean(values)
    if set(values) <= {0, 1}:
        centre = (mean + Z**2 / (2 * count)) / (1 + Z**2 / count)
        half = Z * math.sqrt(mean * (1 - mean) / count + Z**2 / (4 * count**2)) / (1 + Z**2 / count)
        return max(0.0, min(mean, centre - half)), min(1.0, max(mean, centre + half))
    low, high = student_interval(values)
    return (max(0.0, low), min(1.0, high)) if all(0 <= value <= 1 for value in values) else (low, high)


def student_interval(values: Sequence[float]) -> tuple[float, float]:
    """For two or more values with no known bounds, such as differences."""
    mean, half = fmean(values), _student_quantile(len(values) - 1) * stdev(values) / math.sqrt(len(values))
    return mean - half, mean + half


def _student_quantile(freedom: int) -> float:
    """At 97.5%. The series is within 0.2% from five degrees of freedom on."""
    if freedom < 5:
        return (12.706, 4.303, 3.182, 2.776)[freedom - 1]
    terms = (
        (Z**3 + Z) / 4,
        (5 * Z**5 + 16 * Z**3 + 3 * Z) / 96,
        (3 * Z**7 + 19 * Z**5 + 17 * Z**3 - 15 * Z) / 384,
    )
    return Z + sum(term / freedom**power for power, term in enumerate(terms, 1))
