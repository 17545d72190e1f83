import numpy as np


def assert_frequencies(draws, probabilities, bins=40):
    """A chi-square test that a true sampler fails about once in a million seeds."""
    assert (probabilities[draws] > 0).all(), "drew a token that is not eligible"
    # Tokens are pooled by position, which follows the GPU's split of a row, and by probability.
    for order in (np.arange(len(probabilities)), np.argsort(probabilities)):
        pool = np.empty(len(order), int)
        pool[order] = (np.cumsum(probabilities[order]) - probabilities[order] / 2) * bins
        expected = np.bincount(pool, probabilities, bins + 1) * len(draws)
        observed = np.bincount(pool[draws], minlength=bins + 1)[expected > 0]
        expected = expected[expected > 0]
        freedom = max(len(expected) - 1, 1)
        limit = freedom * (1 - 2 / (9 * freedom) + 4.9 * np.sqrt(2 / (9 * freedom))) ** 3  # Wilson-Hilferty
        statistic = ((observed - expected) ** 2 / expected).sum()
        assert statistic < limit, f"chi-square {statistic:.0f} with {freedom} degrees of freedom"
