"""Hypothesis strategies for formulas and their inputs."""

from dataclasses import dataclass

import sympy as sp
from hypothesis import strategies as st

# No assumptions: SymPy would use them to simplify, and the compiler must not need them.
SYMBOLS = sp.symbols("x y z")
COMPLEX_SYMBOLS = (*sp.symbols("u v"), sp.Symbol("t", real=True))

TRIGONOMETRIC = (sp.sin, sp.cos, sp.tan, sp.asin, sp.acos, sp.atan)
HYPERBOLIC = (sp.sinh, sp.cosh, sp.tanh, sp.asinh, sp.acosh, sp.atanh)
ELEMENTARY = (sp.exp, sp.log, sp.Abs) * 3 + TRIGONOMETRIC + HYPERBOLIC
ROOTS = [sp.Rational(p, q) for p, q in [(1, 2), (1, 2), (-1, 2), (3, 2), (5, 2), (1, 3), (-2, 3), (1, 4), (3, 7)]]
EXPONENTS = [2, -1, 3, -2, 4, 7, -5, 0.5, 2.0, -1.3, *ROOTS]

constants = st.one_of(
    st.integers(-5, 5).filter(bool).map(sp.Integer),
    st.sampled_from([sp.Rational(1, 3), sp.Rational(-7, 10), sp.S.Half, sp.pi, sp.E, sp.sqrt(2), sp.Integer(10) ** 25]),
    st.sampled_from([0.1, -2.5, 1e-7, 6.02e23]).map(sp.Float),
)


SPECIAL = (0.0, 0.0, -0.0, -0.0, 1.0, -1.0, 2.0, -3.0, 0.5, 5e-324, -2.3e-308, 1.7e308)


def _coordinate(random, decades, kind):
    if kind is complex:
        return complex(_coordinate(random, decades, float), _coordinate(random, decades, float))
    if random.random() < 0.15:
        return random.choice(SPECIAL if decades > 100 else SPECIAL[:-3])
    reach = random.choice((1, decades))
    return random.choice((1, 1, -1)) * 10 ** random.uniform(-reach, reach)


@st.composite
def points(draw, *kinds, decades=(0.5, 1, 1, 1, 1, 2, 6, 20, 100, 308)):
    """A row of `kinds` (float or complex) for each spread of magnitudes, with zeros of both signs mixed in.

    They come from one drawn seed. Drawn one by one, Hypothesis would spend most examples varying them, not the formula.
    """
    random = draw(st.randoms(use_true_random=True))
    return [tuple(_coordinate(random, spread, kind) for kind in kinds) for spread in decades]


@dataclass(frozen=True)
class Grammar:
    """What a random formula is made of. Repeats in a tuple make its entry more likely."""

    symbols: tuple = SYMBOLS
    constants: st.SearchStrategy = constants
    functions: tuple = ELEMENTARY
    shapes: tuple = ("sum", "sum", "product", "product", "power", "function", "function", "symbolic power")


ARITHMETIC = Grammar(shapes=("sum", "product", "sum", "product", "power"))
REAL = Grammar()
BRANCHING = Grammar(
    functions=(sp.log, sp.exp, sp.asin, sp.sin, sp.Abs, sp.sign, sp.floor, sp.Heaviside),
    shapes=("piecewise", "piecewise", "sum", "product", "power", "function", "extremum"),
)
CANCELLING = Grammar(shapes=("cancelling", "cancelling", "cancelling", "sum", "product", "power"))
# The kinds of subexpression that the compiler's identities look for.
CANCELLATIONS = (
    lambda u, v: sp.log(1 + u),
    lambda u, v: sp.exp(u) - 1,
    lambda u, v: v - v * sp.cos(u),
    lambda u, v: 1 - sp.erf(u),
    lambda u, v: sp.sqrt(u + v) - sp.sqrt(u),
    lambda u, v: sp.sqrt(u**2 + 1) - u,
    lambda u, v: sp.cbrt(u + 1) - sp.cbrt(u),
    lambda u, v: (u + v) ** 3 - u**3,
    lambda u, v: 1 / (u + v) - 1 / u,
    lambda u, v: sp.log(u + v) - sp.log(u),
    lambda u, v: sp.log((u + 1) / u),
    lambda u, v: sp.exp(u) - sp.exp(v),
    lambda u, v: sp.sin(u + v) - sp.sin(u),
    lambda u, v: sp.atan(u + v) - sp.atan(u),
    lambda u, v: sp.sqrt(u**2 + v**2),
    lambda u, v: sp.log(sp.exp(u) + sp.exp(v)),
    lambda u, v: v / (1 + sp.exp(u)),
    lambda u, v: sp.exp(u) / (sp.exp(u) + sp.exp(v)),
)
COMPLEX = Grammar(
    symbols=COMPLEX_SYMBOLS,
    constants=constants | st.sampled_from([sp.I, -2 * sp.I, 1 - sp.I / 3]),
    functions=(*ELEMENTARY, sp.re, sp.im, sp.arg, sp.conjugate, sp.sign),
)


@st.composite
def formulas(draw, grammar=REAL, depth=None):
    """A tree of the given depth (2 to 4 by default), as SymPy arranges it or as written, with shared parts."""
    builder = _Builder(draw, grammar, evaluate=draw(st.booleans()))
    return builder.tree(draw(st.integers(2, 4)) if depth is None else depth)


class _Builder:
    def __init__(self, draw, grammar, evaluate):
        self.draw, self.grammar, self.evaluate = draw, grammar, evaluate
        self.made = []

    def pick(self, choices):
        return choices[self.draw(st.integers(0, len(choices) - 1))]

    def tree(self, depth):
        if depth == 0:
            return self.pick(self.grammar.symbols)
        build = getattr(self, self.pick(self.grammar.shapes).replace(" ", "_"))
        tree = build(self.tree(depth - 1), depth - 1)
        # x - x, and whatever else SymPy turns into a number, could go on to give zoo or leave the domain.
        if (
            tree.is_number
            or tree.has(sp.nan, sp.zoo, sp.oo, -sp.oo)
            or (self.grammar is not COMPLEX and tree.has(sp.I))
        ):
            return self.tree(0)
        self.made.append(tree)
        return tree

    def other(self, depth):
        """A further operand: a constant, a part made earlier, or a new and mostly smaller tree."""
        source = self.pick(("new", "new", "constant", "shared"))
        if source == "constant":
            return self.draw(self.grammar.constants)
        if source == "shared":
            return self.pick(self.made or self.grammar.symbols)
        return self.tree(self.draw(st.integers(0, min(depth, 2))))

    def chain(self, first, depth, combine, invert):
        operands = [self.other(depth) for _ in range(self.pick((1, 1, 2, 3)))]
        operands.insert(self.pick(range(len(operands) + 1)), first)
        return combine(*(invert(each) if self.pick((0, 0, 1)) else each for each in operands), evaluate=self.evaluate)

    def sum(self, first, depth):
        return self.chain(first, depth, sp.Add, lambda term: sp.Mul(-1, term, evaluate=self.evaluate))

    def product(self, first, depth):
        return self.chain(first, depth, sp.Mul, lambda factor: sp.Pow(factor, -1, evaluate=self.evaluate))

    def power(self, first, depth):
        return sp.Pow(first, self.pick(EXPONENTS), evaluate=self.evaluate)

    def symbolic_power(self, first, depth):
        base = self.pick((2, sp.S.Half, *self.grammar.symbols))
        return sp.Pow(*self.pick(((base, first), (first, self.tree(0)))), evaluate=self.evaluate)

    def function(self, first, depth):
        # SymPy's own simplification of these is slow, and is not what is under test.
        return self.pick(self.grammar.functions)(first, evaluate=False)

    def cancelling(self, first, depth):
        return self.pick(CANCELLATIONS)(first, self.pick((self.tree(min(depth, 1)), sp.S.Half, *self.made)))

    def extremum(self, first, depth):
        return self.pick((sp.Max, sp.Min))(first, self.pick((0, self.other(depth))), evaluate=False)

    def piecewise(self, first, depth):
        branches = [first, *(self.other(depth) for _ in range(self.pick((1, 1, 2))))]
        conditions = [self.condition(self.pick((0, 0, 1, 2))) for _ in branches]
        if self.pick((True, True, True, False)):
            conditions[-1] = True
        return sp.Piecewise(*zip(branches, conditions, strict=True), evaluate=False)

    def condition(self, depth):
        if depth == 0:
            # SymPy folds a Piecewise inside a condition into the logic, slowly.
            sides = [part for part in self.made if not part.has(sp.Piecewise)]
            left = self.pick([*self.grammar.symbols, *sides])
            right = self.pick((0, 0, 1, sp.Rational(-7, 10), *self.grammar.symbols))
            return self.pick((sp.Lt, sp.Gt, sp.Le, sp.Ge, sp.Eq, sp.Ne))(left, right, evaluate=False)
        connective = self.pick((sp.And, sp.Or, sp.Xor, sp.Implies, sp.Equivalent, sp.Not))
        if connective is sp.Not:
            return sp.Not(self.condition(depth - 1), evaluate=False)
        return connective(self.condition(depth - 1), self.condition(depth - 1))
