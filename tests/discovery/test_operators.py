"""The user's own operators in `functions=`."""

import json
import pickle

import numpy as np
import pytest
import sympy as sp
from scipy import optimize, special

import symnet
from symnet.errors import SymnetError
from symnet.regression.allowed_functions import read_functions
from symnet.regression.api import read_options
from symnet.regression.description_length import describe
from symnet.regression.model import DEFAULT_FUNCTIONS, Evaluation, Factor, Node, Term, shape, total
from symnet.regression.native_trainer import NativeTrainer
from symnet.regression.operators import Operator, arguments_of, operators_in
from symnet.regression.simplify import simplify
from symnet.regression.table import Table
from symnet.regression.trainer import Candidate, NumPyTrainer

u, v, w = sp.symbols("u v w")
J0, HILL = sp.Lambda(u, sp.besselj(0, u)), sp.Lambda((u, v), u**2 / (v**2 + u**2))
LANGEVIN = sp.Lambda(u, sp.coth(u) - 1 / u)
x, z = COLUMNS = np.random.default_rng(0).uniform([0.2, 1], [8, 4], (120, 2)).T
DATA, NOISE = {"x": x, "z": z}, np.random.default_rng(1).normal(0, 0.01, 120)
X, Z = (Factor(0),), (Factor(1),)


def discover(data, target, functions, evaluations=600, **options):
    return symnet.discover(data, target, functions=functions, max_evaluations=evaluations, progress=False, **options)


def langevin(x, size, rate):
    return size * (1 / np.tanh(rate * x) - 1 / (rate * x))


@pytest.fixture(scope="module")
def magnet():
    return discover({"x": x}, langevin(x, 5.3, 0.67) + NOISE, [{"langevin": LANGEVIN}])


def test_an_operator_has_numbers_inside_and_around_it():
    result = discover(DATA, 2.5 * special.j0(1.7 * x) * z, ["exp", J0])
    assert (str(result.expr), result.status, result.complexity) == ("5*z*besselj(0, 1.7*x)/2", "exact", 8)
    assert result.net(1.0, 2.0).item() == pytest.approx(5 * special.j0(1.7))


def test_a_sympy_function_that_has_no_c_kernel_is_an_operator():
    result = discover({"x": x}, 3 * special.lambertw(2 * x).real, [sp.LambertW], 150)
    assert str(result.expr) == "3*LambertW(2*x)"


def test_a_dict_adds_an_operator_of_two_arguments_to_the_built_in_functions():
    result = discover(DATA, 4 * x**2 / (2.7**2 + x**2) * np.exp(-z), {"hill": HILL}, 1500)
    assert result.to_dict()["calls"] == "4*hill(x, 2.7)*exp(-z)" and result.status == "exact"


def test_a_sum_of_two_calls_is_found():
    result = discover({"x": x}, 1.2 * special.j0(0.6 * x) + 0.7 * special.j0(1.4 * x) + 2, [J0], 200)
    assert str(result.expr) == "6*besselj(0, 3*x/5)/5 + 0.7*besselj(0, 7*x/5) + 2"


def test_an_operator_with_jumps_sees_whole_numbers():
    counts = np.arange(1.0, 61)
    assert (
        str(discover({"n": counts}, 7 * np.floor(counts / 3), [sp.Lambda(u, sp.floor(u / 3))]).expr) == "7*floor(n/3)"
    )


def test_a_variable_of_summation_does_not_capture_a_column():
    t = sp.Symbol("t", real=True)
    result = discover(
        {"t": z}, z + z**2 / 2 + z**3 / 3, {"f": sp.Lambda(u, sp.Sum(u**t / t, (t, 1, 3)))}, 1, start="f(t)"
    )
    assert result.expr.has(sp.Sum) and result.predict({"t": [6]}) == pytest.approx(96)


def test_the_numbers_and_the_band_are_those_of_the_call(magnet):
    values, covariance = optimize.curve_fit(langevin, x, langevin(x, 5.3, 0.67) + NOISE, [5, 1])
    np.testing.assert_allclose(magnet.numbers, np.transpose([values, covariance.diagonal() ** 0.5]), rtol=1e-3)
    assert magnet.expr.has(sp.coth) and "*langevin(0.6" in str(magnet)
    copy, rows = pickle.loads(pickle.dumps(magnet)), {"x": [0.5, 20.0]}
    np.testing.assert_allclose(copy.predict(rows), langevin(np.array(rows["x"]), *values), rtol=1e-5)
    np.testing.assert_allclose(copy.band(rows), magnet.band(rows))


@pytest.mark.parametrize("functions", [[LANGEVIN], None])
@pytest.mark.parametrize("stored", [lambda result: result, lambda result: json.loads(json.dumps(result.to_dict()))])
def test_a_result_is_a_start_whatever_its_operators_are_now_called(magnet, stored, functions):
    again = discover({"x": x}, langevin(x, 5.3, 0.67) + NOISE, functions, 1, start=stored(magnet))
    assert again.complexity == magnet.complexity
    np.testing.assert_allclose(again.numbers, magnet.numbers, rtol=1e-3)


@pytest.mark.parametrize("start", ["2*j0(1.6*x)*z", "2*besselj(0, 1.6*x)*z"])
def test_a_start_may_call_an_operator(start):
    result = discover(DATA, 2.5 * special.j0(1.7 * x) * z, {"j0": J0}, 1, start=start)
    assert str(result.expr) == "5*z*besselj(0, 1.7*x)/2"


def test_a_start_may_have_an_operator_written_out(magnet):
    again = discover({"x": x}, langevin(x, 5.3, 0.67) + NOISE, [LANGEVIN], 1, start=magnet.expr)
    assert again.loss == pytest.approx(magnet.loss, rel=0.05)


def test_a_form_may_call_an_operator_and_find_one_and_be_a_start():
    target = langevin(x, 5.3, 0.67) * z**2 / (4 + z**2) + NOISE / 10
    options = {"functions": [{"hill": HILL, "langevin": LANGEVIN}], "form": "f(x)*hill(z, K)"}
    result = discover(DATA, target, evaluations=900, **options)
    assert abs(result.params["K"]) == pytest.approx(2, rel=0.01) and "langevin(0.6" in str(result)
    assert len(result.numbers) == 3 and all(each.stderr < 0.01 * each.value for each in result.numbers)
    assert discover(DATA, target, evaluations=1, start=result, **options).loss == pytest.approx(result.loss, rel=0.05)
    with pytest.raises(SymnetError, match="the operator hill takes 2 arguments"):
        discover(DATA, target, options["functions"], form="f(x)*hill(z)")


def test_operators_go_with_physical_units():
    units = {"x": "m", "z": "m", "target": "m"}
    result = discover(DATA, z * special.j0(2 * x / z), [J0], units=units)
    assert str(result.expr) == "z*besselj(0, 2*x/z)"


def test_operators_go_with_scikit_learn():
    from sklearn.base import clone

    model = clone(symnet.SymbolicRegressor(functions=[sp.erfc], max_evaluations=300, random_state=0))
    model = pickle.loads(pickle.dumps(model.fit(COLUMNS.T, special.erfc(x / z / 2))))
    assert str(model.expr_) == "erfc(x0/(2*x1))"


def test_a_list_names_all_that_is_allowed_and_a_dict_adds():
    def built_in(given):
        return set(read_functions(given)[0]).intersection(DEFAULT_FUNCTIONS)

    assert built_in([J0]) == set() and built_in([sp.exp, "log", {"hill": HILL}]) == {"exp", "log"}
    assert built_in({"hill": HILL}) == built_in({"exp": sp.exp}) == set(DEFAULT_FUNCTIONS)
    numeric = {"max_size": 9, "max_time": None, "max_evaluations": None, "seed": 0, "n_jobs": None}
    options = read_options(functions=[J0, {"op1": HILL}, J0], outliers=True, progress=False, **numeric)
    assert options.operators == {"op1": HILL, "op2": J0}


@pytest.mark.parametrize(
    ("functions", "message"),
    [
        ([sp.Lambda(u, u * v)], "reads 'v', which is not one of its arguments"),
        ([sp.Lambda((u, v), u**2)], "does not depend on its argument v"),
        ([sp.Lambda((), 1)], "must have from 1 to 5 arguments"),
        ([lambda u: u], "cannot be written as a formula"),
        ({"sinc": np.sinc}, "cannot be written as a formula"),
        (u**2, "does not say what its arguments are"),
        ([sp.Function("g")], "g has no definition"),
        ([sp.Lambda(u, sp.Function("g")(u))], "cannot be compiled"),
        ([sp.Lambda(u, u > 0)], "must give one number"),
        ([sp.Lambda(u, sp.I * u)], "complex, infinite or NaN at every point"),
        ([sp.Lambda(u, sp.log(-1 - u**2))], "complex, infinite or NaN at every point"),
        ({"exp": J0}, "has the name of a function that the search has already"),
        ({"my j0": J0}, "needs a name that a formula can call"),
        ([{"f": J0}, {"f": HILL}], "two operators called"),
    ],
)
def test_a_bad_operator_is_refused(functions, message):
    with pytest.raises(SymnetError, match=message):
        discover(DATA, x, functions)


def test_a_call_is_as_long_as_a_built_in_function():
    (operator,), argument = operators_in(read_functions([J0])[0]), (Term(1.7, X), Term(0.3))
    own, built_in = (total(Term(2.0, (Factor(node),))) for node in (operator.of(argument), Node("exp", argument)))
    assert describe(own, (1, 1)) == pytest.approx(describe(built_in, (1, 1)))


def test_the_order_of_arguments_is_part_of_a_shape():
    hill = Operator("hill", HILL)
    assert shape(hill.of([Term(1.0, X)], [Term(3.0)])) != shape(hill.of([Term(3.0)], [Term(1.0, X)]))


@pytest.mark.parametrize(
    ("body", "trained"),
    [
        (u**2 * w / (v**2 + u**2), 1),
        (sp.erfc(u / sp.sqrt(-v * w)), 1),
        (sp.Min(u, 1e5) * sp.exp(v) + sp.sin(w), 3),
        (sp.Heaviside(u - v) + w, 2),
        (sp.sin(u) * sp.cos(v) * sp.exp(w), 3),
    ],
)
def test_simplifying_removes_each_weight_that_a_symmetry_makes_needless(body, trained):
    call = Operator("f", sp.Lambda((u, v, w), body)).of([Term(-0.7, X)], [Term(-2.3)], [Term(1.9, Z)])
    net, table = total(Term(1.3, (Factor(call),))), Table.of(COLUMNS, x)
    simple = simplify(net, table.column_signs)
    np.testing.assert_allclose(Evaluation(simple, table).value, Evaluation(net, table).value, rtol=1e-10)
    assert sum(each.terms[0].mode for each in arguments_of(simple.terms[0].factors[0].base)) == trained


def test_simplifying_takes_a_minus_sign_out_of_an_even_or_odd_operator():
    operator = Operator("f", sp.Lambda((u, v), sp.sin(u) * sp.cos(v)))
    net = total(Term(1.3, (Factor(operator.of([Term(-0.7, X)], [Term(-2.3, Z)])),)))
    assert simplify(net, (1, 1)) == total(Term(-1.3, (Factor(operator.of([Term(0.7, X)], [Term(2.3, Z)])),)))


@pytest.mark.parametrize("trainer", [NativeTrainer, NumPyTrainer])
def test_both_trainers_train_the_numbers_in_nested_calls(trainer):
    hill, j0 = Operator("hill", HILL), Operator("j0", J0)

    def net(rate, exponent, half):
        inner = j0.of([Term(rate, (Factor(0, exponent, False, True),))])
        return total(Term(2.0, (Factor(hill.of([Term(1.0, (Factor(inner), *Z), 0)], [Term(half)])),)))

    table = Table.of(COLUMNS, Evaluation(net(0.4, 1.1, 1.5), Table.of(COLUMNS, x)).value)
    ((trained, cost),) = trainer(table).train([Candidate(net(0.45, 1.0, 1.2))], 0)
    assert cost < 1e-18 and np.allclose(Evaluation(trained, table).value, table.target)


def test_ctrl_c_in_an_operator_reaches_the_caller_of_the_c_trainer():
    operator = Operator("j0", J0)
    trainer, value = NativeTrainer(Table.of(COLUMNS, special.j0(1.7 * x))), operator.value
    candidates = [Candidate(total(Term(1.0, (Factor(operator.of([Term(1.6, X)])),))))] * 2

    def interrupted(*_):
        raise KeyboardInterrupt

    operator.value = interrupted
    with pytest.raises(KeyboardInterrupt):
        trainer.train(candidates, 0)
    operator.value = value
    assert [each.cost < 1e-18 for each in trainer.train(candidates, 0)] == [True, True]
