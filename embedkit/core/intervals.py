"""Confidence intervals for proportions."""

Z_95 = 1.959964


def wilson_interval(correct: float, count: float) -> tuple[float, float]:
    """Wilson's 95% interval for a proportion.

    Args:
        correct: The number of successes.
        count: The number of observations, which may be an effective sample size.
    """
    centre = (correct + Z_95**2 / 2) / (count + Z_95**2)
    half = Z_95 * (correct * (count - correct) / count + Z_95**2 / 4) ** 0.5 / (count + Z_95**2)
    return (0.0 if correct == 0 else centre - half), (1.0 if correct == count else centre + half)
