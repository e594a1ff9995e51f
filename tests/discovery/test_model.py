"""The model against SymPy, and the trainers against the compiled module."""

import numpy as np
import pytest
import sympy as sp

import symnet
from symnet.regression.constants import recognised
from symnet.regression.expression import from_expression, to_expression
from symnet.regression.model import Evaluation, Factor, Parameter, Term, total
from symnet.regression.native_trainer import NativeTrainer
from symnet.regression.table import Table
from symnet.regression.trainer import Candidate, NumPyTrainer, train_parameters

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
SYMBOLS = a, b, c = sp.symbols("a b c")
# Positive, of both signs, and negative.
COLUMNS = np.random.default_rng(0).uniform([0.5, -2, -3], [2, 2, -1], (37, 3)).T
TRAINERS = pytest.mark.parametrize("trainer", [NativeTrainer, NumPyTrainer])


def values_of(expr):
    return sp.lambdify(SYMBOLS, expr, ["scipy", "numpy"])(*COLUMNS)


def table_of(expr):
    return Table.of(COLUMNS, values_of(expr))


@pytest.mark.parametrize(
    "expr",
    [
        sp.sqrt(2) * a**20 / (4 * sp.pi * c**3) - 6.674e-11 * b,
        sp.sqrt(b) + sp.Abs(c) ** sp.Rational(1, 3),
        (1 + a) ** (b - c) * 10 ** (-b / 20),
        sp.besselj(1, 2 * a) * sp.atan2(b, c) + sp.Max(a, b),
        sp.Piecewise((sp.sqrt(b), b > 0), (c, True)),
    ],
    ids=str,
)
def test_an_exact_import_keeps_the_formula_and_its_values(expr):
    columns = list(SYMBOLS)
    net, table = from_expression(expr, columns, exact=True), table_of(a)
    assert columns == list(SYMBOLS)
    assert to_expression(net, columns, table.column_signs, exact=False, numbers={}) == expr
    np.testing.assert_allclose(Evaluation(net, table).value, values_of(expr), rtol=1e-12)


def test_what_is_no_function_of_numbers_becomes_a_column():
    columns, integral = [a], sp.Integral(sp.exp(-a * b**2), (b, 0, 1))
    assert from_expression(2 * integral, columns, exact=True) == total(Term(2.0, (Factor(1),), 0))
    assert columns == [a, integral]
    with pytest.raises(symnet.SymnetError, match="search can train"):
        from_expression(sp.gamma(a), [a])


@TRAINERS
@pytest.mark.parametrize(
    "formula",
    [
        lambda k: k * a**1.3 * sp.exp(-b / k),
        lambda k: sp.Max(b, k * a - 1) + sp.Min(k * b, c + 2, a),
        lambda k: sp.Abs(b - k / 2) * a,
        lambda k: sp.Piecewise((k * a, b >= 0), (c, True)),
    ],
)
def test_an_imported_start_is_trained(trainer, formula):
    start, table = from_expression(formula(1.6), list(SYMBOLS)), table_of(formula(1.7))
    np.testing.assert_allclose(Evaluation(start, table).value, values_of(formula(1.6)), rtol=1e-12, atol=1e-14)
    ((net, _),) = trainer(table).train([Candidate(start)], 0)
    found = to_expression(net, SYMBOLS, table.column_signs, exact=False)
    np.testing.assert_allclose(values_of(found), table.target, rtol=1e-7, atol=1e-9)


@TRAINERS
def test_a_parameter_is_trained_through_a_fixed_function_beside_a_large_fixed_part(trainer):
    large = sum(sp.sin(k * b) / k for k in range(1, 20))
    call = from_expression(sp.besselj(0, a), list(SYMBOLS), exact=True).terms[0].factors[0].base
    rate = Parameter()
    scaled = call._replace(terms=(Term(1.0, (Factor(total(Term(rate, (Factor(0),)))),), 0),))
    net = total(*from_expression(large, list(SYMBOLS), exact=True).terms, Term(1.0, (Factor(scaled),), 0))
    known = Evaluation(net, table_of(large + sp.besselj(0, 1.3 * a)), {rate: 1.0})
    ((numbers, _),) = train_parameters(trainer, [(net, {rate: 1.0})], known)
    assert numbers[rate] == pytest.approx(1.3, rel=1e-9)


@pytest.mark.parametrize(
    "number", [sp.Rational(-11, 5), 1 / (4 * sp.pi), 32 * sp.pi**2 / 3, sp.pi / 90, sp.Float(0.35), sp.Float(9.81)]
)
def test_a_simple_number_is_recognised_only_if_it_is_close(number):
    assert recognised(float(number) * (1 + 1e-12)) == number
    assert recognised(float(number) * (1 + 1e-8)) == sp.Float(float(number) * (1 + 1e-8))


def test_a_sign_in_a_result_can_be_read_as_a_start():
    u, column = sp.Symbol("u"), np.array([[-2.0, 3.0]])
    net = from_expression(1.5 * sp.sign(u - 1) * sp.Abs(u - 1) ** 0.7, [u])
    assert Evaluation(net, Table.of(column, np.ones(2))).value == pytest.approx([-1.5 * 3**0.7, 1.5 * 2**0.7])
