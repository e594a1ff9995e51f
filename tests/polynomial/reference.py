"""Exact roots from SymPy, and the error that rounding the coefficients accounts for."""

import functools
import itertools
import math
from fractions import Fraction

import mpmath
import sympy as sp

EPS = 2.0**-52


def from_roots(real=(), pairs=(), lead=1):
    """Correctly rounded coefficients, from real roots and the (real, imaginary) parts of conjugate pairs."""
    factors = [[1, -Fraction(x)] for x in real]
    factors += [[1, -2 * Fraction(x), Fraction(x) ** 2 + Fraction(y) ** 2] for x, y in pairs]
    product = [Fraction(lead)]
    for factor in factors:
        terms = [0] * (len(product) + len(factor) - 1)
        for (i, a), (j, b) in itertools.product(enumerate(product), enumerate(factor)):
            terms[i + j] += a * b
        product = terms
    return [float(term) for term in product]


@functools.cache
def exact_roots(coefficients):
    polynomial = sp.Poly([sp.Rational(value) for value in coefficients], sp.Symbol("x"))
    (zeros,), polynomial = polynomial.terms_gcd()
    found = [0j] * zeros
    for factor, multiplicity in polynomial.sqf_list()[1]:
        terms = [int(term) for term in factor.clear_denoms()[1].all_coeffs()]
        # mpmath's accuracy is absolute, so it needs as many more bits as the coefficients span.
        bits = 100 + max(term.bit_length() for term in terms)
        with mpmath.workprec(bits):
            found += [complex(z) for z in mpmath.polyroots(terms, maxsteps=2000, extraprec=bits)] * multiplicity
    return found


def tolerance(coefficients, root):
    """About how far the root moves when each coefficient changes by 16 eps."""
    with mpmath.workprec(200):
        terms, z = [mpmath.mpf(value) for value in coefficients], mpmath.mpc(root)
        change = 16 * EPS * mpmath.polyval([abs(term) for term in terms], abs(z))
        distances = []
        for order in range(1, len(coefficients)):
            terms = [term * (len(terms) - 1 - place) for place, term in enumerate(terms[:-1])]
            if taylor := abs(mpmath.polyval(terms, z)) / math.factorial(order):
                distances.append(mpmath.root(change / taylor, order))
        return float(min(distances))


def is_right(coefficients, found):
    """Whether some pairing puts every root within its tolerance."""
    exact = [(root, tolerance(coefficients, root)) for root in exact_roots(tuple(coefficients))]
    return any(
        all(abs(z - root) <= allowed for z, (root, allowed) in zip(pairing, exact, strict=True))
        for pairing in itertools.permutations(found)
    )
