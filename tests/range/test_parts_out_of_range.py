"""Formulas of which a part overflows or underflows, while the whole is an ordinary number."""

import math

import mpmath
import pytest
import sympy as sp
import torch
import torch.utils.checkpoint

import symnet
from tests.backends import assert_same, doubles, on_all_backends, on_torch_backends, using

SINGLE, DOUBLE = torch.float32, torch.float64
PLANCK = "3.74e-5*x^3/(exp(1.4388*x/t)-1)"


def exactly(expr, point):
    """The value and then the derivatives, from SymPy's own formulas."""
    symbols = sp.symbols(list(point))
    with mpmath.workdps(450):
        function = sp.lambdify(symbols, [expr, *map(expr.diff, symbols)], "mpmath")
        return [complex(each) for each in function(*map(mpmath.mpmathify, point.values()))]


def value_and_gradient(net, point, dtype=DOUBLE):
    columns = {name: torch.tensor([value, 1.5], dtype=dtype, requires_grad=True) for name, value in point.items()}
    values = net(**columns)
    with torch.no_grad():
        assert_same(net(**columns), values.detach(), rtol=8 * torch.finfo(dtype).eps)
    return [each[0].item() for each in (values, *torch.autograd.grad(values.real.sum(), list(columns.values())))]


@on_all_backends
@pytest.mark.parametrize(
    ("text", "point", "dtype"),
    [
        ("a^x*exp(-a)/x!", {"a": 150, "x": 145}, DOUBLE),
        ("log((1+erf(x/sqrt(2)))/2)", {"x": -41}, DOUBLE),
        ("log(erfc(x))", {"x": 30}, DOUBLE),
        ("log(gamma(x))", {"x": 200}, DOUBLE),
        ("LambertW(exp(x))", {"x": 710}, DOUBLE),
        (PLANCK, {"x": 16000, "t": 300}, SINGLE),
        ("6.6e-34^2/(9.1e-31*x^2)", {"x": 2.0**-30}, SINGLE),
        ("1e-50/x", {"x": 2.0**-66}, SINGLE),
        ("y/x^6", {"x": 2.0**-13, "y": 2.0**-10}, SINGLE),
        # A subnormal part gives a finite result with few right digits.
        ("1 + x*y*z", {"x": 1.1e-160, "y": 1.3e-160, "z": 1e308}, DOUBLE),
        ("x^40*exp(-x)", {"x": 740}, DOUBLE),
        ("y/x^3", {"x": 1e-60, "y": 3}, DOUBLE),
        ("x*log(exp(x))", {"x": 1e80}, DOUBLE),
        # A normal hazard rate, and a truncated normal density.
        ("exp(-x^2)/(1 - (1 + erf(x))/2)", {"x": 30}, DOUBLE),
        ("exp(-x^2)/(erf(b) - erf(a))", {"x": 12.5, "a": 12, "b": 13}, SINGLE),
    ],
)
def test_values_and_gradients(backend, text, point, dtype):
    net = symnet.compile(text)
    expected, tiny = exactly(net.to_sympy(), point), torch.finfo(dtype).tiny
    found = value_and_gradient(using(backend, net), point, dtype)
    assert found == pytest.approx(expected, rel=1e-11 if dtype is DOUBLE else 1e-5, abs=tiny)


@on_all_backends
@pytest.mark.parametrize(
    ("text", "x", "dtype", "expected"),
    [
        ("2e40*x", 1e-10, SINGLE, 2e30),
        ("1/asinh(1/exp(-x))", 800, DOUBLE, 1 / (800 + math.log(2))),
        ("log(1 - tanh(x)^2)", 400, DOUBLE, math.log(4) - 800),
        ("x + 4000!/3999!", 0, DOUBLE, 4000),
        ("x + log(5000!)", 0, DOUBLE, math.lgamma(5001)),
        ("log(x/4000!)", 1, DOUBLE, -math.lgamma(4001)),
        ("10^400*x^2", 1e-200, DOUBLE, 1),
        ("10.0^-400/x^2", 1e-200, DOUBLE, 1),
        ("Piecewise((1, exp(x) > 2*exp(x - 1)), (0, True))", 800, DOUBLE, 1),
        ("Piecewise((1, exp(-x) > 0), (0, True))", 800, DOUBLE, 1),
        ("log(Max(exp(-x), exp(-2*x)))", 800, DOUBLE, -800),
        ("3*exp(x)/(exp(x) - 1)", 1e20, DOUBLE, 3),
    ],
)
def test_values(backend, text, x, dtype, expected):
    found = using(backend, symnet.compile(text))(torch.tensor([x], dtype=dtype))
    assert found.dtype is dtype
    assert_same(found, [expected], rtol=8 * torch.finfo(dtype).eps)


@on_all_backends
def test_the_slope_of_a_vanishing_bose_factor(backend):
    assert abs(value_and_gradient(using(backend, symnet.compile("1/(exp(x)-1)")), {"x": 710})[1]) < 1e-307


@on_all_backends
def test_the_faddeeva_function(backend):
    z = sp.Symbol("z")
    expr, point = sp.exp(-(z**2)) * sp.erfc(-sp.I * z), {"z": 30 + 0.5j}
    value, slope = exactly(expr, point)
    found = value_and_gradient(using(backend, symnet.compile(expr)), point, torch.complex128)
    assert found == pytest.approx([value, slope.conjugate()], rel=1e-9)


@pytest.mark.parametrize(
    ("text", "x"),
    [
        *(
            (f"log(Abs({part}))", x)
            for part, x in [
                *(("sinh(x)", -800), ("cosh(x)", -800), ("exp(x) - 1", 800), ("2^x", -2000), ("x^x", 5000.5)),
                *(("(-x)^301", 1e5), ("x^(-7/3)", 1e200), ("(1 + 1/x)^(x^2)", 1024), ("sech(x)", 900)),
                *(("gamma(x)", -180.5), ("beta(x, 700)", 900), ("binomial(x, 1000)", 2500), ("erfi(x)", 40)),
                *(("besseli(2, x)", 900), ("besselk(1/2, x)", 900), ("besselj(300, x)", 2), ("bessely(300, x)", 2)),
                *(("airyai(x)", 150), ("airybi(x)", 150), ("Ei(x)", 800), ("Ei(x)", -800), ("expint(2, x)", 800)),
                *(("uppergamma(200, x)", 150), ("lowergamma(200, x)", 150), ("uppergamma(3, x)", 900)),
                *((f"{f}(exp(x))", -800) for f in ("sin", "tan", "asin", "atan", "sinh", "tanh", "asinh", "erf")),
                *(("besselj(1, exp(x))", -800), ("sqrt(exp(2*x) + exp(x)^2)", 800)),
            ]
        ),
        ("asinh(exp(x))", 800),
        ("log(1 + x^3)", 1e200),
        ("atan2(exp(x), exp(2*x - 801))", 800),
    ],
)
def test_each_kind_of_function(text, x):
    net = symnet.compile(text, ["x"])
    function = sp.lambdify(net.inputs, net.to_sympy(evaluate=False), "mpmath")
    with mpmath.workdps(60):
        expected = [float(function(mpmath.mpf(x))), float(mpmath.diff(function, x, h=abs(x) * 1e-20))]
    assert value_and_gradient(net, {"x": x}) == pytest.approx(expected, rel=1e-12)


@on_all_backends
def test_second_derivatives_and_compiled_ones(backend):
    net = using(backend, symnet.compile("log(cosh(x)*x^3)"))
    x = doubles(800, grad=True)
    (slope,) = torch.autograd.grad(net(x), x, create_graph=True)
    for found in (slope.detach(), net.jacobian()(x.detach())):
        assert_same(found.flatten(), [1 + 3 / 800])
    for found in (torch.autograd.grad(slope, x)[0], net.hessian()(x.detach())):
        assert_same(found.flatten(), [-3 / 800**2], rtol=1e-9)


@on_all_backends
def test_a_parameter_that_float32_cannot_hold(backend):
    net = using(backend, symnet.compile("k/x", parameters={"k": 1e-50}))
    values = net(torch.tensor([1e-30, 1e-20]))
    assert_same(values.detach(), [1e-20, 1e-30], rtol=1e-6)
    assert values.dtype is SINGLE
    values.sum().backward()
    assert_same(net.params["k"].grad, 1e30, rtol=1e-6)


@on_all_backends
@pytest.mark.parametrize("dtype", [SINGLE, DOUBLE])
def test_other_rows_keep_every_bit(backend, dtype):
    net = using(backend, symnet.compile("log(cosh(x*y))/y"))
    x, y = torch.linspace(0.1, 3, 40, dtype=dtype)[:, None], torch.tensor([0.7, 1.3], dtype=dtype)
    spoiled = x.clone()
    spoiled[5] = 2000
    found = []
    for column in (x, spoiled):
        values = net(column.requires_grad_(), y)
        found.append(torch.cat([values.detach(), *torch.autograd.grad(values.sum(), column)], 1))
    assert (found[0] != found[1]).any(1).nonzero().tolist() == [[5]]
    assert_same(found[1][5], [2000 - math.log(2) / 0.7, 2000 - math.log(2) / 1.3, 2], rtol=1e-6)


@on_all_backends
def test_the_last_row_of_a_batch_that_threads_share(backend):
    net, threads = using(backend, symnet.compile("x*y/z")), torch.get_num_threads()
    x = torch.ones(300_000, dtype=DOUBLE)
    x[-1] = 1e-200
    torch.set_num_threads(2)
    try:
        assert net(x, x, x)[-1] == 1e-200
    finally:
        torch.set_num_threads(threads)


@on_torch_backends
def test_a_supplied_function_is_called_once(backend):
    calls = []
    net = symnet.compile("log(cosh(f(x)))", functions={"f": lambda x: calls.append(x) or 2 * x})
    assert value_and_gradient(using(backend, net), {"x": 400}) == pytest.approx([800 - math.log(2), 2])
    assert len(calls) == 2


def test_the_units_multiply_the_mantissas():
    net, seen = symnet.compile("x*y/z"), []
    net.units["mul"].register_forward_hook(lambda unit, operands, result: seen.append(result) or 2 * result)
    assert net(1e200, 1e200, 1e300).item() != pytest.approx(1e100)
    assert any(result.isfinite() for result in seen)


@on_all_backends
def test_without_rewriting_the_form_given_is_computed(backend):
    assert using(backend, symnet.compile("log(gamma(x))", rewrite=False))(200.0) == math.inf
    assert using(backend, symnet.compile("2e40*x", rewrite=False))(torch.tensor([1e-10])) == math.inf


@on_all_backends
def test_a_slope_that_alone_overflows_is_right_in_each_backward_pass(backend):
    x = doubles(1e-60, 2, grad=True)
    values = using(backend, symnet.compile("3/x^3 + x"))(x)
    for _ in range(2):
        assert_same(torch.autograd.grad(values.sum(), x, retain_graph=True)[0], [-9e240, 1 - 9 / 16])


def test_a_checkpoint_is_mended():
    x = doubles(800, grad=True)
    torch.utils.checkpoint.checkpoint(symnet.compile("log(cosh(x))"), x, use_reentrant=False).backward()
    assert_same(x.grad, [1])


@on_all_backends
def test_constants_beyond_float32_serve_under_tracers_and_transforms(backend):
    net, x = using(backend, symnet.compile("1e-50/x")), torch.tensor([1e-20])
    compiled = torch.compile(net, backend="eager", fullgraph=True)
    for function in (torch.func.vmap(net), compiled, torch.export.export(net, (x,)).module()):
        torch.testing.assert_close(function(x), torch.tensor([1e-30]), rtol=1e-6, atol=0)
