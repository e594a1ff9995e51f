"""The search's table of settings, against the code that it names."""

import re
from pathlib import Path

import numpy as np
import pytest

from benchmarks.discovery.ablation import search_for
from benchmarks.discovery.laws import Law, Range
from symnet.regression import settings
from symnet.regression.model import DEFAULT_FUNCTIONS, ONE, Evaluation, Factor, Node, Term, power, total
from symnet.regression.mutations import MUTATIONS
from symnet.regression.parent import Context, Parent, Parts
from symnet.regression.screening import Screen
from symnet.regression.settings import DEFAULT, Sampler
from symnet.regression.starts import REGRESSIONS, trigonometric
from symnet.regression.table import Table
from symnet.regression.templates import FACTORS, TEMPLATES
from symnet.regression.transforms import TRANSFORMS, separable_factors, transformed_targets

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
x, y, z = COLUMNS = np.random.default_rng(0).uniform([0.5, 0.2, -1], [2, 3, 1], (64, 3)).T


def context_of(target, columns, seed=0):
    table, rng = Table.of(COLUMNS, target), Sampler(seed)
    return Context(table, columns, DEFAULT_FUNCTIONS, Screen(table, columns, DEFAULT_FUNCTIONS, rng), Parts(), rng)


def test_the_table_and_the_code_have_the_same_names():
    assert set(MUTATIONS) == {*DEFAULT.growing, *DEFAULT.replacing, *DEFAULT.rewriting}
    for code, table in [
        (TEMPLATES, DEFAULT.templates),
        (FACTORS, DEFAULT.factors),
        (TRANSFORMS, DEFAULT.transforms),
        (REGRESSIONS, DEFAULT.regressions),
    ]:
        assert set(code) == set(table)
    names = [name for section in DEFAULT.sections().values() for name in section]
    assert len(names) == len(set(names))


def test_every_probability_stands_in_the_table_and_is_used():
    files = ("search", "population", "parent", "mutations", "templates", "screening", "starts", "transforms")
    source = "".join(Path(settings.__file__).with_stem(name).read_text(encoding="utf-8") for name in files)
    assert not re.findall(r"random\(\) *[<>]", source)
    assert set(re.findall(r'chance\("(\w+)"', source)) <= set(DEFAULT.chances)
    assert not [name for name in DEFAULT.chances if f'"{name}"' not in source]


def test_the_manual_lists_every_mutation():
    page = (Path(__file__).parents[2] / "docs/internals/search.md").read_text(encoding="utf-8")
    assert re.findall(r"^\| (?:\w+ )?\| `(\w+)` \|", page, re.MULTILINE) == list(MUTATIONS)


def test_an_unknown_name_is_refused():
    with pytest.raises(KeyError, match="no setting 'drop_trem'"):
        DEFAULT.with_weights({"drop_trem": 0})


@pytest.mark.parametrize("name", sorted(set(MUTATIONS) - {"retrain"}))
def test_each_mutation_changes_a_formula(name):
    bracket = total(ONE, Term(0.3, (Factor(0), Factor(1))))
    decay = Node("exp", (Term(-0.4, (Factor(1),)),))
    net = total(Term(2.0, (Factor(0), Factor(bracket))), Term(0.5, (Factor(2, odd=False), Factor(decay))), Term(1.5))
    parent = Parent(net, context_of(x * np.exp(-y) + z, [0, 1, 2]))
    children = [MUTATIONS[name](parent) for _ in range(10)]
    assert any(
        child and child != net and np.isfinite(Evaluation(child, parent.table).value).all() for child in children
    )


@pytest.mark.parametrize("outside", [(), (power(0, 0.5), Factor(2))])
def test_undoing_a_transform_gives_the_target_back(outside):
    scale = np.sqrt(x) * z if outside else 1
    table = Table.of(COLUMNS, -scale * y / 3.1)
    found = transformed_targets(table, DEFAULT_FUNCTIONS, DEFAULT, outside)
    assert set(found) == set(TRANSFORMS) | ({"y"} if outside else set())
    for each in found.values():
        wider = Table.of(np.vstack([COLUMNS, each.values]), table.target)
        undone = each.undone(total(Term(1.0, (Factor(len(COLUMNS)),))))
        np.testing.assert_allclose(Evaluation(undone, wider).value, table.target, rtol=1e-10)


def test_separable_factors_are_those_beside_the_hard_part_with_their_exponents_rounded():
    hard = total(ONE, Term(0.3, (power(1, 1.7),)))
    net = total(Term(2.0, (Factor(0, 0.497, odd=False, free=True), power(1, 0.9), Factor(2), power(hard, -1.0))))
    assert separable_factors(net, Sampler(0)) == ((power(0, 0.5), Factor(2)), {1})


def test_a_regression_finds_a_ratio_of_sines_and_cosines():
    target = np.sin(y) * (5 + np.cos(y) ** 2) / (1 + np.cos(y) ** 2) ** 2
    contexts = [context_of(target, [1], seed) for seed in range(20)]
    found = [Evaluation(net, each.table).value for each in contexts for net in trigonometric(each, total(ONE))]
    assert any(np.allclose(values, target, rtol=1e-8, atol=0) for values in found)


def test_an_entry_that_is_switched_off_leads_to_no_formula():
    law = Law("", "log(1 + 2.5*a + 0.3*b**2)", {"a": Range(0.1, 9), "b": Range(0.1, 9)})
    # Which way leads to the law depends on the rounding of the processor, so the first seed that takes this one counts.
    seed = next(seed for seed in range(10) if "exp(y)" in search_for(law, 0.0, [], 1500, seed)["history"])
    assert search_for(law, 0.0, [], 1500, seed)["recovered"]
    assert "exp(y)" not in search_for(law, 0.0, ["exp(y)"], 1500, seed)["history"]
