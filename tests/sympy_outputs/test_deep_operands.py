"""SymPy is never handed a deep operand, whether to rewrite a call or to build the formula again."""

import pytest
import sympy as sp

import symnet

x, y, k = sp.symbols("x y k")


def raw(cls, *args):
    return sp.Basic.__new__(cls, *map(sp.sympify, args))


def doubled(levels):
    """A tree of 2**levels leaves whose value is that of x."""
    expr = x
    for _ in range(levels):
        expr = raw(sp.Max, expr, raw(sp.Abs, expr))
    return expr


@pytest.mark.parametrize(
    ("wrap", "expected"),
    [
        (lambda deep: raw(sp.Sum, deep, sp.Tuple(k, 0, 2)), 1.5),
        (lambda deep: raw(sp.legendre, 2, deep), -0.125),
        (lambda deep: raw(sp.KroneckerDelta, deep, x), 1),
        (lambda deep: raw(sp.Contains, x, raw(sp.Interval, 0, deep, False, True)), 0),
        (lambda deep: raw(sp.Implies, raw(sp.Gt, deep, 0), x > 1), 0),
        (lambda deep: raw(sp.polar_lift, deep), 0.5),
    ],
    ids=range(6),
)
def test_there_and_back(wrap, expected):
    net = symnet.compile(wrap(doubled(200)), [x, sp.Abs(y), "q(t)"])
    assert net(0.5, 0, 0).item() == expected == symnet.compile(net.to_sympy())(0.5).item()


def test_a_refusal_is_short():
    with pytest.raises(symnet.SymnetError, match="must be a callable") as raised:
        symnet.compile(x, functions={"f": doubled(200)})
    assert len(str(raised.value)) < 200


def test_what_the_terms_of_a_sum_share_is_imported_once():
    visits = []

    class counted(sp.Function):
        def _eval_expand_func(self, **hints):
            visits.append(self)
            return self.args[0] ** 2

    net = symnet.compile(sp.Sum(counted(x) * k + sp.Sum(y * k, (y, 1, 2)), (k, 1, 100)))
    assert net(2).item() == 7 * 5050 and len(visits) == 1
