"""What the tests need to know of each row of the operator table. A row that is not named here fails the suite."""

import functools
import math
from dataclasses import dataclass

import sympy as sp
import torch
from hypothesis import settings
from hypothesis import strategies as st
from mpmath import mp
from mpmath.libmp import NoConvergence

import symnet
from symnet.compiler.operators import OPERATORS
from symnet.compiler.operators.bridge import COMPLEX
from symnet.inspection.oracle.functions import without_c99

EPS = 2.0**-52
# The default profile draws 100 examples, which for every row in turn would be too slow.
SOME = settings(max_examples=settings().max_examples // 8)
FEW = settings(max_examples=settings().max_examples // 33)


def between(low, high):
    """Floats with every bit in use, and also whole numbers and halves."""
    scattered = st.integers(1, 2**32).map(lambda n: low + (high - low) * (n * 0.6180339887498949 % 1))
    return st.one_of(scattered, scattered, st.integers(math.ceil(2 * low), math.floor(2 * high)).map(lambda n: n / 2))


def spread(low, high):
    """Either sign, with a magnitude from 10**low to 10**high, and as often one of a few units."""
    far = st.tuples(st.sampled_from([1, -1]), between(low, high)).map(lambda pair: pair[0] * 10 ** pair[1])
    return st.one_of(between(-6, 6), far)


def whole(low, high):
    return st.integers(low, high).map(float)


ANY, LARGE, MODERATE = spread(-300, 300), spread(-12, 6), spread(-8, 2.2)
ORDER, SMALL = between(-12, 30), between(-4, 5)


@dataclass(frozen=True, eq=False)
class Case:
    """A function of numbers. `draws` has a strategy for each argument; `orders` are typical fixed arguments."""

    name: str
    draws: tuple
    orders: tuple = ((),)
    # The mpmath function, where SymPy cannot print one that is right.
    precise: object = None
    # "holomorphic"; "parts", for a function of the real and imaginary parts; or "real", for NaN off the real axis.
    complex: str = "holomorphic"

    @property
    def row(self):
        return OPERATORS[self.name]

    @property
    def symbols(self):
        return sp.symbols(f"x:{self.row.arity}")

    @property
    def fixed(self):
        return self.row.fixed_arguments if self.orders != ((),) else ()

    @property
    def free(self):
        return [position for position in range(self.row.arity) if position not in self.fixed]

    @property
    def is_slow(self):
        """Whether mpmath takes so long that only a few fixed points check the derivatives."""
        return self.name in ("zeta", "elliptic_f", "elliptic_e_incomplete", "hyp3f2", "hyp4f3")

    def is_quick_at(self, z):
        return self.name not in ("hyp3f2", "hyp4f3") or abs(z) < 0.7

    def arguments(self, orders, values):
        """All the arguments in their order, from the fixed and the free ones."""
        placed = dict(zip((*self.fixed, *self.free), (*orders, *values), strict=True))
        return [placed[position] for position in range(self.row.arity)]

    def of(self, *args):
        return (self.row.meaning or self.row.sympy)(*args)

    @functools.cached_property
    def expr(self):
        return self.of(*self.symbols)

    @functools.cache  # noqa: B019
    def net(self, domain="real"):
        return symnet.compile(self.expr, self.symbols, domain=domain)

    @functools.cached_property
    def _kernel(self):
        return self.precise or sp.lambdify(self.symbols, without_c99(self.expr), "mpmath")

    def exact(self, *args):
        """The value at mpmath's working precision, or None at a pole."""
        try:
            value = mp.convert(self._kernel(*(mp.convert(arg if arg.imag else arg.real) for arg in args)))
        except (ZeroDivisionError, ValueError, NoConvergence):
            return None
        return value if mp.isfinite(value) else None


def column(values, dtype=torch.float64):
    return torch.tensor(values, dtype=dtype)


def _spherical(cylindrical, at_zero):
    # SymPy's own evalf has the wrong sign left of 0. This agrees with its `expand_func`.
    def function(n, z):
        value = mp.sqrt(mp.pi / 2) / mp.sqrt(z) * cylindrical(n + 0.5, z)
        return value.real if mp.isint(n) and not z.imag else value

    return lambda n, z: function(n, z) if z or n < 0 else at_zero(n)


def _atan2(y, x):
    return -1j * mp.log((x + 1j * y) / mp.sqrt(x**2 + y**2)) if x.imag or y.imag else mp.atan2(y, x)


def _erfinv(x):
    return mp.erfinv(x) if abs(x) <= 1 else mp.mpc(0, 1)


def _erfcinv(x):
    with mp.extraprec(max(0, -mp.mag(x)) if x else 0):
        return _erfinv(1 - x)


def _polylog(s, z):
    with mp.workprec(min(mp.prec, 200)):
        value = mp.polylog(s, z)
    return value.real if not z.imag and z <= 1 else value


def _betainc(a, b, low, high, regularized=False):
    # mpmath subtracts two integrals from 0, which near 1 agree in many digits.
    with mp.extraprec(8 * int(b.real)):
        return mp.betainc(a, b, low, high, regularized=regularized)


def _zeta(s, a):
    # mpmath's Hurwitz zeta is right to an absolute error only.
    with mp.extraprec(max(0, int(s.real * mp.log(abs(a) or 1, 2)))):
        return mp.zeta(s, a)


def _each(names, *draws, **fields):
    return [Case(name, draws, **fields) for name in names.split()]


def _hypergeometric(p, q):
    orders = ((0.5, -1.25, 2, 1.5)[:p] + (1.5, 2.25, 3)[:q],)
    argument = spread(-6, 1.3) if p <= q or p < 3 else spread(-6, -0.2).filter(lambda z: abs(z) < 0.7)
    return Case(
        f"hyp{p}f{q}",
        (*[SMALL] * p, *[between(0.25, 5)] * q, argument),
        orders,
        lambda *args: mp.hyper(args[:p], args[p:-1], args[-1]),
    )


_BESSEL_ORDERS = ((0,), (1,), (-2.5,))
_GAMMA_DRAWS = (ORDER | between(0.1, 200), MODERATE)
_BETA_DRAWS = (between(0.1, 40), between(0.1, 40), between(0, 1), between(0, 1))
_FUNCTIONS = [
    *_each("sin cos tan cot sec csc sinc asin acos atan acot asec acsc asinh acosh atanh asech", ANY),
    Case("acoth", (ANY,), precise=lambda x: mp.acoth(x) if x else mp.pi / 2 * 1j),
    Case("acsch", (ANY,), precise=mp.acsch),
    *_each("log log2 log10 Sqrt Cbrt tanh", ANY),
    Case("coth", (ANY,), precise=mp.coth),
    Case("csch", (spread(-300, 2.85),), precise=mp.csch),
    *_each("exp exp2 sinh cosh sech", spread(-300, 2.85)),
    Case("expm1", (spread(-300, 2.85),), precise=mp.expm1),
    Case("log1p", (ANY,), precise=mp.log1p),
    Case("pow", (LARGE, between(-20, 20))),
    Case("hypot", (ANY, ANY)),
    Case("fma", (LARGE, LARGE, LARGE)),
    Case("atan2", (LARGE, LARGE), precise=_atan2),
    *_each("abs sign re im conjugate arg floor ceil frac", ANY, complex="parts"),
    Case("mod", (LARGE, LARGE), precise=lambda a, b: a % b if b else mp.nan, complex="real"),
    *_each("max min", LARGE, LARGE, complex="real"),
    Case("heaviside", (ANY, SMALL), precise=lambda x, at_zero: mp.mpf(x > 0) if x else at_zero, complex="real"),
    *_each("erf erfc erfi", spread(-300, 1.4)),
    Case("erfinv", (spread(-300, 0),), precise=_erfinv, complex="real"),
    Case("erfcinv", (between(0, 2) | spread(-30, 0),), precise=_erfcinv, complex="real"),
    *_each("fresnels fresnelc Si Ci li", LARGE),
    *_each("gamma factorial Ei Shi Chi", spread(-300, 2.25)),
    Case("loggamma", (ANY,)),
    Case("digamma", (LARGE,), precise=mp.digamma),
    Case("trigamma", (MODERATE,), precise=lambda x: mp.psi(1, x)),
    Case("polygamma", (whole(0, 12), MODERATE), ((0,), (3,)), mp.psi),
    Case("beta", (LARGE, LARGE)),
    Case("binomial", (LARGE | whole(-60, 1200), MODERATE | whole(0, 600))),
    Case("besseli", (ORDER, MODERATE), _BESSEL_ORDERS, lambda n, x: mp.besseli(abs(n) if mp.isint(n) else n, x)),
    Case("bessely", (ORDER, MODERATE), _BESSEL_ORDERS, lambda n, x: mp.bessely(n, x) if x else mp.ninf),
    *_each("besselj besselk hankel1 hankel2", ORDER, MODERATE, orders=_BESSEL_ORDERS),
    Case("jn", (ORDER, MODERATE), ((0,), (2,)), _spherical(mp.besselj, lambda n: int(n == 0))),
    Case("yn", (ORDER, MODERATE), ((0,), (2,)), _spherical(mp.bessely, lambda n: mp.ninf)),
    *_each("airyai airybi", spread(-300, 2)),
    Case("airyaiprime", (spread(-300, 2),), precise=lambda x: mp.airyai(x, 1)),
    Case("airybiprime", (spread(-300, 2),), precise=lambda x: mp.airybi(x, 1)),
    Case("expint", (ORDER, MODERATE), ((1,), (2.5,))),
    Case("lowergamma", _GAMMA_DRAWS, ((-0.75,), (2.5,)), lambda a, x: x**a / a * mp.hyp1f1(a, a + 1, -x)),
    Case("uppergamma", _GAMMA_DRAWS, ((2.5,), (-0.75,)), lambda a, x: mp.gammainc(a, x) if x or a > 0 else mp.inf),
    Case("betainc", _BETA_DRAWS, ((2.5, 1.25),), _betainc),
    Case("betainc_regularized", _BETA_DRAWS, ((2.5, 1.25),), functools.partial(_betainc, regularized=True)),
    Case("LambertW", (ANY, whole(-2, 1)), ((0,), (-1,)), lambda x, k: mp.lambertw(x, int(k))),
    *_each("elliptic_k elliptic_e", LARGE),
    *_each("elliptic_f elliptic_e_incomplete", MODERATE, MODERATE),
    Case("zeta", (between(-20, 30), st.just(1.0) | between(0.1, 20)), precise=_zeta),
    Case("polylog", (whole(-2, 6), spread(-8, 2)), ((2,), (3,)), _polylog),
    *(_hypergeometric(p, q) for q in range(4) for p in range(q + 2)),
]
FUNCTIONS = {case.name: case for case in _FUNCTIONS}

# Text for each condition, and its truth in Python.
CONDITIONS = {
    "lt": ("x < y", lambda x, y: x < y),
    "le": ("x <= y", lambda x, y: x <= y),
    "eq": ("Eq(x, y)", lambda x, y: x == y),
    "ne": ("Ne(x, y)", lambda x, y: x != y),
    "and": ("And(x < 0, y < 1)", lambda x, y: x < 0 and y < 1),
    "or": ("Or(x < 0, y < 1)", lambda x, y: x < 0 or y < 1),
    "xor": ("Xor(x < 0, y < 1)", lambda x, y: (x < 0) != (y < 1)),
    "not": ("Not(x < y)", lambda x, y: not x < y),
    "isnan": ("isnan(x)", lambda x, y: math.isnan(x)),
    "isinf": ("isinf(x)", lambda x, y: math.isinf(x)),
    "truth": ("Or(x < y, 1 < 2)", lambda x, y: True),
}

x, y = sp.symbols("x y")
_M = sp.ImmutableMatrix([[x + 4, y], [1, x * y + 9]])
# Rows that only the compiler puts in: a formula that needs them, and its options.
INTERNAL = {
    "sign_of magnitude sign_product apply_sign negate": (-x * y, {}),
    "select guard": (sp.Piecewise((sp.sqrt(x), x > 0), (y * x, True)), {}),
    "real_part imaginary_part join detach": (x / (y + sp.I), {"domain": "complex"}),
    "det": (sp.Determinant(_M), {}),
    "solve": (sp.MatMul(sp.Inverse(_M), sp.ImmutableMatrix([1, y])), {}),
    "live_power even_power odd_power": (sp.exp(x) ** 1.5 + x**2.0 + y**3.0, {"trainable": "floats"}),
    "factorial_factors shifted look_up gamma1p": (sp.factorial(x + 4) * y, {}),
    "complex_gamma1p": (sp.factorial(x + sp.I * y + 4), {"domain": "complex"}),
    "hypot3": (sp.sqrt(x**2 + y**2 + 4 * x**2 * y**2), {}),
    "sinhc": (sp.Derivative(sp.Shi(x), x) * y, {}),
}
# Rows with a test of their own, in test_internal.py.
TESTED_APART = {"delta", "nan_if_negative", "zeta_derivative", "complex_zeta_derivative"}
# And those that serve values beyond the floats' range, in tests/range/.
TESTED_APART |= {"ldexp", "exponent"}
# And the one in test_tiny_and_huge.py.
TESTED_APART |= {"zeta_difference", "complex_zeta_difference"}
# And the line shape, in tests/fitting/.
TESTED_APART |= {"voigt", "complex_voigt"}


def covered():
    twins = {COMPLEX + name for name in FUNCTIONS} & set(OPERATORS)
    return {*FUNCTIONS, *twins, *CONDITIONS, *" ".join(INTERNAL).split(), *TESTED_APART}
