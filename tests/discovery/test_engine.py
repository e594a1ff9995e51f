"""The two trainers against each other, and the algebra against evaluation."""

import random
from dataclasses import replace

import numpy as np
import pytest
import sympy as sp

import symnet
from symnet.regression.archive import Problem
from symnet.regression.expression import to_expression
from symnet.regression.model import (
    DEFAULT_FUNCTIONS,
    FREE,
    FUNCTIONS,
    ONE,
    TYPICAL,
    WIDE,
    Evaluation,
    Factor,
    Node,
    Term,
    columns_of,
    power,
    total,
)
from symnet.regression.native_trainer import NativeTrainer
from symnet.regression.search import Search
from symnet.regression.settings import Sampler
from symnet.regression.simplify import simplify
from symnet.regression.table import Table
from symnet.regression.trainer import Candidate, NumPyTrainer
from symnet.regression.transforms import random_substitution

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
SYMBOLS = a, b, c = sp.symbols("a b c")
# Positive, of both signs, and negative. The number of rows fills no whole vector.
COLUMNS = np.random.default_rng(0).uniform([0.5, -2, -3], [2, 2, -1], (37, 3)).T


def table_of(expr, asinh_scale=np.inf):
    return replace(Table.of(COLUMNS, sp.lambdify(SYMBOLS, expr)(*COLUMNS)), asinh_scale=asinh_scale)


@pytest.mark.parametrize("trainer", [NativeTrainer, NumPyTrainer])
class TestTrainers:
    @pytest.mark.parametrize("name", DEFAULT_FUNCTIONS)
    def test_each_function_has_the_right_value_and_slope(self, trainer, name):
        table = table_of(3.1 * b * FUNCTIONS[name].symbolic(0.43 * a), asinh_scale=0.1)
        start = total(Term(2.5, (Factor(1), Factor(Node(name, (Term(0.4, (Factor(0),)),))))))
        ((net, cost),) = trainer(table).train([Candidate(start)], 0)
        assert cost < 1e-24
        assert (net.terms[0].weight, net.terms[0].factors[1].base.terms[0].weight) == pytest.approx((3.1, 0.43))

    def test_exponents_are_learned_and_rounded_where_the_data_allow(self, trainer):
        table = table_of(a**1.37 * b**3 / (1 + a * c**2 / 2))
        below = total(ONE, Term(1.0, (power(2, 2.0),), FREE | TYPICAL | WIDE))
        start = total(Term(1.0, (Factor(1), power(below, -1.0)), FREE | TYPICAL | WIDE))
        ((net, _),) = trainer(table, [0, 1, 2]).train([Candidate(start)], 30)
        found = to_expression(simplify(net, table.column_signs), SYMBOLS, table.column_signs, exact=True)
        assert found == a**1.37 * b**3 / (1 + a * c**2 / 2)

    def test_a_candidate_that_is_not_finite_is_left_out(self, trainer):
        bad = total(Term(1.0, (Factor(Node("log", (Term(1.0, (Factor(2),)),))),)))
        found = trainer(table_of(2.5 * a)).train([Candidate(bad), Candidate(total(Term(1.0, (Factor(0),))))], 0)
        assert [net.terms[0].weight for net, _ in found] == [pytest.approx(2.5)]


def test_a_network_past_the_limits_is_left_out():
    large = total(*(Term(1.0, (power(0, float(k)),)) for k in range(40)))
    assert NativeTrainer(table_of(a)).train([Candidate(large)], 0) == []


def random_node(rng, depth, function="sum"):
    terms = []
    for _ in range(rng.choice((1, 2, 2, 3))):
        bases = rng.sample(range(3), rng.choice((0, 1, 2)))
        bases += (
            [random_node(rng, depth - 1, rng.choice(("sum", "sum", "exp", "log", "sin")))]
            if depth and rng.random() < 0.6
            else []
        )
        factors = [power(base, rng.choice((1.0, 1.0, -1.0, 2.0, 0.5, -2.0))) for base in bases]
        terms.append(Term(rng.choice((1.0, -1.0, 0.5, rng.uniform(-2, 2))), tuple(factors), 0))
    return Node(function, tuple(terms))


def test_simplifying_and_writing_out_keep_the_values():
    rng, table, checked = random.Random(0), table_of(a), 0
    for _ in range(150):
        net = random_node(rng, 2)
        found = Evaluation(net, table)
        values = found.value
        if not (np.isfinite(list(found.values.values())).all() and abs(values).max() < 1e3):
            continue
        # Training with nothing free only records each node's sign.
        for signed, _ in NativeTrainer(table).train([Candidate(net)], 0):
            simple = simplify(signed, table.column_signs)
            expr = to_expression(simple, SYMBOLS, table.column_signs, exact=False)
            np.testing.assert_allclose(Evaluation(simple, table).value, values, rtol=1e-8, atol=1e-10)
            np.testing.assert_allclose(sp.lambdify(SYMBOLS, expr)(*COLUMNS), values, rtol=1e-8, atol=1e-10)
            checked += 1
    assert checked > 70


def test_a_change_of_variables_lets_a_product_learn_the_exponent_of_a_bracket():
    table = table_of(2.2 * a * (a - c) ** -1.37)
    held = total(Term(1.0, (power(total(Term(1.0, (Factor(0),)), Term(-0.96, (Factor(2),)))),)))
    drawn = (random_substitution(table, [0, 2], (), [held], Sampler(seed)) for seed in range(20))
    change = next(each for each in drawn if [columns_of(node) for node in each.nodes] == [{0, 2}])
    wider = change.table(table)
    ((net, _),) = NativeTrainer(wider, [0, 3]).train([Candidate(total(Term(1.0, (), FREE | WIDE)))], 30)
    found = to_expression(simplify(change.undone(net), table.column_signs), SYMBOLS, table.column_signs, exact=True)
    assert found == sp.Rational(11, 5) * a * (a - c) ** -1.37


def test_a_search_starts_from_a_given_network_and_pays_a_given_price():
    start, priced = total(Term(1.0, (Factor(0), Factor(1)), 0)), []

    def price(net):
        priced.append(net)
        return 10.0 * len(net.terms)

    search = Search(Problem(table_of(a * b + 0.3), NativeTrainer, frozenset(), starts=(start,), price=price), 0)
    assert start in priced
    for _ in search.run():
        pass
    best = search.archive.best
    assert best.description.nats == price(best.net) and best.is_exact


@pytest.mark.parametrize(
    "law",
    [
        lambda a, b, c: a * (b + 1) * (0.24 * b * c + 10 * b + 5) / (8 * b + 5),
        lambda a, b, c: 9.81 * a * (np.cos(b) ** 2 + 5) * np.sin(b) / (np.cos(b) ** 2 + 1) ** 2,
    ],
    ids=["polynomials", "with an angle"],
)
def test_a_long_ratio_of_polynomials_is_found_exactly(law):
    columns = np.random.default_rng(0).uniform(0.1, 1.5, (3, 500))
    result = symnet.discover(columns.T, law(*columns), max_evaluations=4000, progress=False)
    assert result.status == "exact" and result.predict([[3, 4, 5]]) == pytest.approx([law(3, 4, 5)])
