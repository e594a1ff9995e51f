"""Values of a module against SymPy's own, for objects that the oracle of error bounds does not read."""

import pytest
import sympy as sp
import torch

import symnet


def entries(value):
    if isinstance(value, sp.MatrixExpr) or (hasattr(value, "as_explicit") and not isinstance(value, sp.MatrixBase)):
        value = value.as_explicit()
    return sp.flatten(value.tolist() if hasattr(value, "tolist") else [value])


def assert_agrees(expr, inputs, points, *, expected=None, **options):
    """The module, and the formula that it gives back, against `expected` (by default `expr`) at exact points."""
    net = symnet.compile(expr, inputs, **options)
    for point in points:
        exact = dict(zip(inputs, map(_exact, point), strict=True))
        result = net(*(torch.tensor(value, dtype=torch.float64) for value in point)).flatten().tolist()
        for reference in (expr if expected is None else expected, net.to_sympy()):
            wanted = [complex(sp.S(entry).xreplace(exact).doit().evalf(25)) for entry in entries(reference)]
            assert result == pytest.approx(wanted, rel=1e-12, abs=1e-15), point
    return net


def _exact(value):
    return sp.ImmutableMatrix(value).applyfunc(sp.Rational) if isinstance(value, list) else sp.Rational(value)
