"""The gamma family on arrays. SciPy's own beta and binom lose up to 8 digits on large arguments."""

import math
import sys

import numpy as np
import torch

from .arrays import Array, extended, is_pole, is_whole, special

# Gamma overflows just past this.
_LARGEST_DIRECT = 170
# From here on four terms of Stirling's series are exact to rounding.
_STIRLING = 30
_LONGEST_PRODUCT = 32


def gamma(x: Array) -> Array:
    # Infinite at every pole, so that 1/gamma is 0 there.
    return np.where(is_pole(x) & (x < 0), math.inf, special.gamma(x))


def gamma1p(x: Array) -> Array:
    """Gamma(x + 1), without the rounding of x + 1."""
    return np.where((abs(x) <= 1) | is_pole(x), gamma(x + 1), x * gamma(x))


def loggamma(x: Array) -> Array:
    # Unlike SciPy's, this keeps its digits near the zeros at 1 and 2.
    return torch.lgamma(torch.tensor(x, device="cpu")).numpy()


def polygamma(n: Array, x: Array) -> Array:
    result = np.where(n == 0, special.psi(x), math.nan)
    rows = (n > 0) & is_whole(n)
    s, z = n[rows] + 1, x[rows]
    sign, left = (-1.0) ** s, z < 0
    series = special.zeta(s, np.where(left, z - np.floor(z), z))
    # The terms left of 0 are a difference of two more such series, however many they are.
    s_left, z_left = s[left], z[left]
    series[left] += sign[left] * (special.zeta(s_left, np.ceil(z_left) - z_left) - special.zeta(s_left, 1 - z_left))
    underflowed = (abs(series) < sys.float_info.min) & (s > 2)
    # Far out, the first term of the asymptotic series is all of it.
    leading = np.exp(_log_gamma(extended(s - 1)) - (s - 1) * np.log(extended(z))).astype(float)
    tiny = np.where(z > 1e17 * s, leading, math.nan)
    result[rows] = np.where(z == math.inf, 0, sign * np.where(underflowed, tiny, special.gamma(s) * series))
    return np.where(is_pole(x) & (n >= 0) & is_whole(n), np.where(n % 2 == 1, math.inf, -math.inf), result)


def complex_digamma(n: Array, z: Array) -> Array:
    """SciPy has no higher order for complex arguments."""
    return np.where(n == 0, special.psi(z), math.nan)


def _stirling_rest(x: Array) -> Array:
    r = 1 / (x * x)
    rest: Array = (1 / 12 - r * (1 / 360 - r * (1 / 1260 - r / 1680))) / x
    return rest


def _log_gamma(x: Array) -> Array:
    """For a long double that is positive; NaN for any other."""
    stirling = (x - 0.5) * np.log(x) - x + np.log(2 * np.arccos(np.longdouble(-1))) / 2 + _stirling_rest(x)
    direct = np.log(extended(special.gamma(x.astype(float))) * np.where(x > 0, 1, -np.nan))
    return np.asarray(np.where(x > _STIRLING, stirling, direct))


def logarithmic_gamma(x: Array, shift: int = 0) -> tuple[Array, Array]:
    return np.ones_like(x), _log_gamma(extended(x) + shift)


def logarithmic_beta(first: Array, second: Array) -> tuple[Array, Array]:
    a, b = extended(first), extended(second)
    # Past this, the logarithms would cancel in more digits than a long double has to spare.
    return np.where(a + b < 1e6, 1.0, math.nan), _log_gamma(a) + _log_gamma(b) - _log_gamma(a + b)


def logarithmic_binomial(n: Array, k: Array) -> tuple[Array, Array]:
    factor, logarithm = logarithmic_beta(extended(n) - k + 1, extended(k) + 1)
    return factor / (n + 1), -logarithm


def beta(first: Array, second: Array) -> Array:
    a, b = np.maximum(first, second), np.minimum(first, second)
    total = a + b
    # What the sum lost to rounding, which gamma would magnify.
    lost = (a - (total - (total - a))) + (b - (total - a))
    small = special.gamma(a) / special.gamma(total) * special.gamma(b) * (1 - special.psi(total) * lost)
    rest = _stirling_rest(a) - _stirling_rest(total)
    one_large = special.gamma(b) * a**-b * np.exp(b - (total - 0.5) * np.log1p(b / a) + rest)
    exponent = rest + _stirling_rest(b) - a * np.log1p(b / a) - b * np.log1p(a / b)
    both_large = np.sqrt(2 * math.pi * (1 / a + 1 / b)) * np.exp(exponent)
    return np.select(
        [
            (a == math.inf) & (b > 0),
            is_pole(a) | is_pole(b) | is_pole(total) | (b < -_LARGEST_DIRECT / 2) | (abs(b) < 1e-150),
            np.maximum(a, total) < _LARGEST_DIRECT,
            b >= _STIRLING,
            b > -_STIRLING,
        ],
        [0.0, math.nan, small, both_large, one_large],
        math.nan,
    )


def _whole_binomial(n: float, k: float) -> float:
    top, count = int(n), int(k)
    sign = -1 if top < 0 and count % 2 else 1
    top = count - top - 1 if top < 0 else top
    count = min(count, top - count)
    if count <= 0:
        return sign * (count == 0)
    # (top/count)**count is a lower bound, which spares working out a huge number.
    if count > sys.float_info.max_exp or count * math.log2(top // count) > sys.float_info.max_exp:
        return sign * math.inf
    exact = math.comb(top, count)
    return sign * (float(exact) if exact <= sys.float_info.max else math.inf)


def binomial(n: Array, k: Array) -> Array:
    result = np.where((n > -0.5) & (k > -0.5) & (n - k > -0.5), 1 / ((n + 1) * beta(n - k + 1, k + 1)), math.nan)
    whole = is_whole(k)
    short = whole & ~is_whole(n) & (k >= 0) & (k <= _LONGEST_PRODUCT)
    top, count = n[short], k[short]
    product = np.ones_like(top)
    for i in range(int(count.max(initial=0))):
        product *= np.where(i < count, (top - i) / (i + 1), 1)
    result[short] = product
    exact = whole & is_whole(n) & (k >= 0)
    result[exact] = list(map(_whole_binomial, n[exact].tolist(), k[exact].tolist()))
    result[whole & (k < 0) | np.isinf(k) & (n > -1)] = 0
    result[is_pole(n + 1) & is_whole(n) & ~whole & np.isfinite(k)] = math.inf
    return result
