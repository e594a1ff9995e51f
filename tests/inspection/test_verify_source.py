"""`verify` compares with what the user gave, and says what it could not check."""

import dataclasses
import pickle
from concurrent.futures import ThreadPoolExecutor

import mpmath
import pytest
import sympy as sp
import torch
from sympy.physics.units import speed_of_light

import symnet
from symnet.compiler.frontend import scalars
from symnet.compiler.ir.record import OPERATORS

x, y, k = sp.symbols("x y k")
n = sp.Symbol("n", integer=True)
f, g, q = sp.symbols("f g q", cls=sp.Function)
K, A = sp.IndexedBase("K"), sp.MatrixSymbol("A", 2, 2)


def verify(net, ranges=(0.5, 3), **options):
    return symnet.verify(net, ranges, samples=5, **options)


SOURCES = {
    "expression": (sp.sinh(x) * y, {}),
    "text": ("[sinh(x)^-2 + real_root(y, 3)*log(x, 2), Piecewise((x^(4/2), 0 < x < 2), (besselj(-1, y), True))]", {}),
    "containers": ({"u": [sp.Matrix([x, 2]), "x/y"], "v": (sp.sinh(y), x > y)}, {}),
    "parameters": (k * sp.sinh(x) + K[1], {"parameters": {k: 0.3, K: [1, -2.5]}}),
    "floats": (2.5 * sp.sinh(x) ** 2.0, {"trainable": "floats"}),
    "units": (3 * sp.sinh(x) - y, {"trainable": "units"}),
    "definitions": ("f(x) + g(y)", {"functions": {"f": sp.Lambda(k, g(k) * y), g: sp.sinh}}),
    "stacked": (f(x, y) / g(x, y), {"functions": {(f, g): sp.Lambda((x, y), sp.Tuple(sp.sinh(y), x))}}),
    "replaced": (
        sp.log(sp.sinh(x)) / sp.sqrt(y) + abs(x),
        {"functions": {"log": sp.Lambda(k, sp.log(1 + k**2)), "sqrt": sp.Lambda(k, sp.sqrt(k + 1)), "abs": sp.cos}},
    ),
    "lambda": (sp.Lambda((y, x), sp.sinh(x) - y), {}),
    "cse": (sp.cse([sp.sinh(x + y) ** 2, sp.sinh(x + y) * x]), {}),
    "equation": ([sp.Eq(sp.sinh(x), y), sp.Eq(q(x), x * y)], {}),
    "set": (sp.FiniteSet(sp.sinh(x), -x), {}),
    "leaves": (sp.Derivative(sp.sinh(q(x)), x), {"inputs": [q(x), q(x).diff(x)]}),
    "derivative": (sp.Derivative(f(x) / x, x, 3), {"functions": {f: sp.Lambda(k, sp.sinh(k))}}),
    "sum": (sp.Sum(K[sp.Mod(n + 1, 3)] * sp.sinh(n * x), (n, 0, 2)) + sp.Product(x + n, (n, 4, 1)), {}),
    "matrix": (sp.sinh(x) * A.inv() * A.T, {}),
    "expanded": (sp.chebyshevt(12, sp.sinh(x) / 10) + sp.rf(-x, y), {}),
}


@pytest.mark.parametrize("name", SOURCES)
def test_a_planted_importer_bug_is_found_in_every_kind_of_source(name, monkeypatch):
    expr, options = SOURCES[name]
    report = verify(symnet.compile(expr, **options), beyond=False)
    assert report.ok and report.reference == "source", report
    assert "the formula that was given to compile" in str(report)

    right = scalars.apply
    monkeypatch.setattr(scalars, "apply", lambda op, args: right(OPERATORS["tanh"] if op.name == "sinh" else op, args))
    assert verify(symnet.compile(expr, **options), beyond=False).values.failed


def test_the_modules_own_formula_would_hide_that_bug_and_says_so(monkeypatch):
    monkeypatch.setattr(scalars, "apply", lambda op, args: args[0].call("tanh"))
    report = verify(pickle.loads(pickle.dumps(symnet.compile("sinh(x)"))))
    assert report.ok and report.reference == report.to_dict()["reference"] == "module"
    assert "cannot show a fault in reading the formula" in str(report)


def test_a_planted_wrong_derivative_is_found(monkeypatch):
    monkeypatch.setitem(OPERATORS, "sinh", dataclasses.replace(OPERATORS["sinh"], partials=lambda y, x: (y,)))
    assert verify(symnet.compile(sp.Derivative(sp.sinh(x), x))).values.failed

    def steeper(t):
        return t.sinh().detach() + (t - t.detach()) * t.cosh().detach() * (1 + 1e-12)

    monkeypatch.setitem(OPERATORS, "sinh", dataclasses.replace(OPERATORS["sinh"], kernel=steeper))
    report = verify(symnet.compile("y*sinh(x)"), beyond=False)
    assert (report.ok, report.values.failed, report.worst.by) == (False, 0, "x")


@pytest.mark.parametrize(
    ("options", "reference", "said"),
    [
        ({"parameters": {"k": 2}}, "source", "given to compile"),
        ({"trainable": "floats"}, "module", "Floats have been trained"),
        ({"trainable": "units"}, "module", "units have been tuned"),
    ],
)
def test_after_training(options, reference, said):
    net = symnet.compile("1.5*x^2 - k", **options)
    with torch.no_grad():
        for parameter in net.parameters():
            parameter += 0.25
    report = verify(net, beyond=False)
    assert report.ok and report.reference == reference and said in str(report)


@pytest.mark.parametrize("expr", [speed_of_light * x, sp.Derivative(sp.Trace(A * A), A), sp.Sum(n * A, (n, 1, 0))])
def test_what_only_the_front_end_can_write_out_still_verifies(expr):
    report = verify(symnet.compile(expr))
    assert report.ok and report.reference == "module"


def test_expr_may_be_text_and_use_the_parameters():
    net = symnet.compile("k*f(x)", parameters={"k": 3}, functions={"f": torch.tanh})
    assert verify(net, expr="k*tanh(x)").ok and verify(net, expr="k*tanh(x)").reference == "expr"
    assert not verify(net, expr="2*tanh(x)").ok


def test_it_says_when_no_derivative_was_checked():
    report = verify(symnet.compile("sqrt(x)"), {"x": 0})
    assert not report.ok and report.values.checked and "no derivative" in report.verdict
    assert "No derivative by x could" in str(verify(symnet.compile("sqrt(x) + y"), {"x": 0, "y": (0, 1)}))
    assert "values only" in verify(symnet.compile("2 + pi")).verdict


@pytest.mark.parametrize(
    ("formula", "ranges", "step"),
    [
        ("log(exp(x))", (800, 900), "exp(x) overflows"),
        ("log(erfc(x))", (30, 40), "erfc(x) underflows"),
        ("x*y + log(gamma(x + y))", (1, 200), "gamma(x + y) overflows"),
    ],
)
def test_a_step_out_of_range_is_named(formula, ranges, step):
    net = symnet.compile(formula, rewrite=False)
    report = verify(net, ranges)
    assert not report.ok and report.out_of_range[0].step == step and step in report.verdict
    example = report.out_of_range[0].example
    findings = symnet.explain(net, example.inputs).findings
    assert step.partition(" ")[0] in findings[0].message and f"{example.exact:.17g}"[:12] in findings[0].message


def test_a_harmless_underflow_is_checked_and_passed():
    net = symnet.compile("x + exp(-x)", rewrite=False)
    report = verify(net, (800, 900), beyond=False)
    assert report.ok and not report.out_of_range
    assert not symnet.explain(net, {"x": 850}).findings


def test_threads_leave_mpmaths_precision_alone():
    net = symnet.compile("sin(x)*erf(y) + pi")
    expected = verify(net)
    with mpmath.workprec(20), ThreadPoolExecutor(4) as pool:
        assert list(pool.map(verify, [net] * 4)) == [expected] * 4
        assert mpmath.mp.prec == 20
