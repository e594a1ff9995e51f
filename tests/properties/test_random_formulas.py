"""Random formulas at random inputs, against SymPy, for values and gradients, on every back end."""

import shutil
from collections import Counter

import pytest
import torch
from hypothesis import Phase, given, settings

import symnet
from tests import strategies
from tests.exactness import assert_matches_sympy
from tests.strategies import formulas, points

BACK_ENDS = {"units": lambda net: net, "torch": lambda net: net.fuse("torch"), "native": lambda net: net.fuse("native")}
SUITES = {
    "real": (strategies.REAL, "real", (float, float, float)),
    "arithmetic": (strategies.ARITHMETIC, "real", (float, float, float)),
    "branching": (strategies.BRANCHING, "real", (float, float, float)),
    "cancelling": (strategies.CANCELLING, "real", (float, float, float)),
    "complex": (strategies.COMPLEX, "complex", (complex, complex, float)),
}


def run_suite(suite, prepare, share, *, phases=tuple(Phase), dtype=torch.float64, is_hooked=False, **options):
    """Check a share of the profile's number of formulas, and count the numbers with a bound and without."""
    grammar, domain, coordinates = SUITES[suite]
    counts = Counter()

    @settings(max_examples=round(share * settings().max_examples), phases=phases, report_multiple_bugs=False)
    @given(formulas(grammar), points(*coordinates))
    def check(expr, rows):
        net = prepare(symnet.compile(expr, grammar.symbols, domain=domain, **options))
        # Autograd has to reach the hooks, so the backward pass is its own, and redoes no row.
        judging = {"as_written": True} if is_hooked else {}
        for tally in assert_matches_sympy(net, expr, rows, unbounded=None, domain=domain, dtype=dtype, **judging):
            counts["bounded"] += sum(sample.computed == sample.computed for sample in tally.checked)
            counts["unbounded"] += tally.unbounded.total()

    check()
    return counts


@pytest.mark.parametrize("back_end", BACK_ENDS)
@pytest.mark.parametrize("suite", SUITES)
def test_values_and_gradients_are_sympys(suite, back_end):
    if back_end == "native" and not shutil.which("cc"):
        pytest.skip("no C compiler")
    counts = run_suite(suite, BACK_ENDS[back_end], 0.06 if back_end == "native" else 0.6)
    assert counts["bounded"] > counts["unbounded"] / 2, counts


def test_formulas_in_the_form_given():
    counts = run_suite("real", BACK_ENDS["units"], 0.4, rewrite=False)
    assert counts["bounded"] > counts["unbounded"] / 2, counts


def test_through_the_sign_nodes():
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
        counts = run_suite("real", BACK_ENDS["units"], 0.4, is_hooked=True)
    assert counts["bounded"] > counts["unbounded"] / 2, counts


def test_float32():
    counts = run_suite("real", BACK_ENDS["torch"], 0.4, dtype=torch.float32)
    assert counts["bounded"] > counts["unbounded"] / 2, counts


def nudge(net, operator, change):
    """Load raw weights that make the unit's first weight smaller by `change`."""
    state = net.state_dict()
    weight = float(net.units[operator].read_out()[0].weights[0][0])
    m_hat = state[f"units.{operator}.M_hat"].clone()
    log_base = net.units[operator].log_base
    tanh = torch.tanh(state[f"units.{operator}.W_hat"][0, 0] * log_base)
    m_hat[0, 0] = torch.logit((weight - change) / tanh) / log_base
    net.load_state_dict(state | {f"units.{operator}.M_hat": m_hat})
    assert float(net.units[operator].read_out()[0].weights[0][0]) == pytest.approx(weight - change, abs=1e-14)
    return net


@pytest.mark.parametrize("back_end", ["units", "torch"])
@pytest.mark.parametrize("operator", ["add", "sub", "mul", "div", "sqrt", "cbrt"])
def test_the_suite_fails_when_a_weight_is_off_by_1e_9(operator, back_end):
    with pytest.raises(AssertionError, match="off by more than 16 bounds"):
        run_suite("arithmetic", lambda net: BACK_ENDS[back_end](nudge(net, operator, 1e-9)), 3, phases=[Phase.generate])
