"""Checks of noise, each with controls that must fail."""

from scipy import stats


def is_gaussian(values, deviation):
    """Fails a true sample about once in a billion runs, so it can be used on secret noise."""
    z = values.flatten().double() / deviation
    squares = stats.chi2(len(z)).cdf(float(z.square().sum()))
    return 1e-10 < squares < 1 - 1e-10 and stats.kstest(z.numpy(), "norm").pvalue > 1e-10


def assert_deviation(values, deviation):
    assert is_gaussian(values, deviation)
    assert not is_gaussian(values, 0.94 * deviation)
    assert not is_gaussian(values, 1.06 * deviation)
