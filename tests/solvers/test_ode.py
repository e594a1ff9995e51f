"""Values and derivatives of `symnet.ode`, against closed forms and mpmath. Tensor code spares most tests a build."""

import math
import signal

import mpmath
import numpy as np
import pytest
import sympy as sp
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sympy.physics import mechanics

import symnet
from symnet import ode
from symnet.compiler.solvers.ode import sensitivity, sparse_lu, steps
from symnet.compiler.targets.c import statements

x, y, z, v, t, a, b, g, k = sp.symbols("x y z v t a b g k")
EXPLICIT = {"method": "explicit"}


def on_tensors(expr, inputs=None, **options):
    return symnet.compile(expr, inputs, **options).fuse("torch")


def doubles(*values):
    return torch.tensor(values, dtype=torch.float64)


FACTORS = st.sampled_from([1, k, x, y, t, sp.sin(x), sp.cos(k * y), sp.tanh(x - y), 1 / (1 + y**2), sp.exp(-(x**2))])
BOUNDED = st.sampled_from([1, k, sp.sin(y), sp.cos(x + t), sp.atan(k * x), 1 / sp.sqrt(1 + x**2)])
TERMS = st.builds(sp.Mul, st.sampled_from([-1, 1, sp.S.Half]), FACTORS, BOUNDED)
SLOPES = st.lists(TERMS, min_size=1, max_size=2).map(lambda terms: sp.Add(*terms))
NUMBERS = st.integers(-6, 6).map(lambda n: n / 8)


@settings(max_examples=max(4, settings().max_examples // 50))
@given(SLOPES, SLOPES, st.sampled_from(["auto", "stiff"]), NUMBERS, NUMBERS, st.sampled_from([0.25, 0.5]))
def test_random_equations_agree_with_mpmath(f, h, method, first, parameter, end):
    rhs, changes = sp.Matrix([f - k * y, h + x]), sp.Matrix(2, 2, sp.symbols("s:4"))
    variation = rhs.jacobian([x, y]) * changes + rhs.jacobian([k, a])
    slopes = sp.lambdify([t, [x, y, *changes]], [entry.subs(k, parameter) for entry in (*rhs, *variation)], "mpmath")
    with mpmath.workdps(15):
        exact = mpmath.odefun(slopes, 0, [first, 1, 0, 1, 0, 0], tol=1e-11, degree=10)(end)
        expected = np.array([exact[0], exact[2], exact[3], slopes(end, exact)[0]], float)
    solution = ode({x: rhs[0], y: rhs[1]}, t, initial=[a, 1], method=method)
    point = doubles(parameter, first, end).requires_grad_()
    value = on_tensors(solution[x], [[k, a, t]])(point)
    assert_allclose([value.item(), *torch.autograd.grad(value, point)[0]], expected, rtol=1e-7, atol=1e-7)


@pytest.fixture(scope="module")
def logistic():
    return symnet.compile(ode({x: k * x * (1 - x)}, t, initial={x: a}, **EXPLICIT)[x], [t, k, a])


def exact_logistic(t, k, a):
    return a / (a + (1 - a) * torch.exp(-k * t))


@pytest.mark.parametrize("backend", ["units", "torch", "native"])
def test_values_and_gradients_forward_and_backward_in_time(logistic, backend):
    net = logistic if backend == "units" else logistic.fuse(backend)
    inputs = [own.requires_grad_() for own in (doubles(-1, 0, 0.5, 3), doubles(0.5, 2)[:, None], doubles(0.2))]
    found, expected = net(*inputs), exact_logistic(*inputs)
    torch.testing.assert_close(found, expected, rtol=1e-7, atol=0)
    gradients = (torch.autograd.grad(own.sum(), inputs) for own in (found, expected))
    torch.testing.assert_close(*gradients, rtol=1e-7, atol=1e-9)


def test_second_derivatives_and_torch_func(logistic):
    point, rates = doubles(1.5, 0.7, 0.2), doubles(0.5, 1, 2)
    expected = torch.autograd.functional.hessian(lambda p: exact_logistic(*p), point)
    assert_allclose(logistic.fuse("torch").hessian([t, k])(*point), expected[:2, :2], rtol=1e-6)
    found, expected = (
        torch.func.vmap(torch.func.jacfwd(lambda k, f=f: f(doubles(1, 2), k, point[2])))(rates)
        for f in (logistic, exact_logistic)
    )
    assert_allclose(found, expected, rtol=1e-7)


def test_float32(logistic):
    inputs = torch.tensor([0.5, 3]), torch.tensor(2.0), torch.tensor(0.2)
    torch.testing.assert_close(logistic(*inputs), exact_logistic(*inputs), rtol=1e-5, atol=0)


def test_the_results_come_from_the_units_and_their_hooks_are_called():
    net = symnet.compile(ode({x: -k * x}, t, initial={x: 1}, max_steps=50, **EXPLICIT)[x])
    exact, calls = net(1.0, 0.1), []
    hook = net.units["mul"].register_forward_hook(lambda *_: calls.append(1))
    assert_allclose(net(1.0, 0.1), exact, rtol=1e-14)
    assert len(calls) > 100
    hook.remove()
    net.units["add"].load_state_dict(net.units["sub"].state_dict())
    assert not torch.isclose(net(1.0, 0.1), exact, rtol=1e-3)


@pytest.mark.parametrize("backend", ["torch", "native"])
def test_a_row_does_not_depend_on_those_with_which_it_shares_steps(logistic, backend):
    net = logistic.fuse(backend)
    times = torch.cat([torch.linspace(0, 3, 12).double(), doubles(2.5, -1, 0.1, math.nan, 3, 1e-9, -0.5, 1)])
    rates = doubles(1, 3, math.nan)
    together = net(times, rates[:, None], 0.2)
    alone = torch.stack([net(times.flip(0)[:, None], rates, 0.2).flip(0).T[:, 5], net(times[5], rates, 0.2)])
    assert_allclose(alone, together[:, 5].expand(2, 3), rtol=0)
    assert_allclose(together[1, 12:], [net(time, 3.0, 0.2) for time in times[12:]], rtol=0)
    assert_allclose(together, exact_logistic(times, rates[:, None], 0.2), rtol=1e-7)


def test_a_time_series_costs_one_solve_and_a_few_steps_for_each_row():
    evaluated, f = [], sp.Function("f")

    def slope(x):
        evaluated.append(x.numel())
        return torch.cos(x)

    net = on_tensors(ode({x: 1.5 + f(x)}, t, initial={x: 0}, **EXPLICIT)[x], functions={f: slope})
    net(10.0)
    one, evaluated[:] = sum(evaluated), []
    net(torch.rand(100, generator=torch.Generator().manual_seed(0)).double() * 10)
    assert sum(evaluated) < one + 100 * 40 < 10 * one


def test_each_row_finds_out_whether_it_is_stiff():
    problem = {x: -k * (x - sp.cos(t)) - sp.sin(t)}
    net = symnet.compile(ode(problem, t, initial={x: 2}, max_steps=500)[x])
    rates = np.array([0.1, 10, 1e4, 1e9])
    assert_allclose(net(rates, 5.0), math.cos(5) + np.exp(-5 * rates), rtol=1e-7)
    explicit = on_tensors(ode(problem, t, initial={x: 2}, max_steps=30, **EXPLICIT)[x])
    assert "max_steps" in symnet.why_nan(explicit, 1e9, 5.0)


def test_the_code_for_large_systems(monkeypatch):
    """Stages in a loop, an inverted block, bodies that are cut, and derivatives in turn, all on a small system."""
    monkeypatch.setattr(steps, "_MOST_UNROLLED", 0)
    monkeypatch.setattr(statements, "LONGEST_BODY", 100)
    monkeypatch.setattr(sensitivity, "_MOST_TOGETHER", 0)
    monkeypatch.setattr(steps, "ordering", lambda rows: [sparse_lu.Block(list(range(len(rows))), 0, True)])
    solution = ode({x: -a * x + b * y, y: a * x - b * y}, t, initial=[1, 0], max_steps=1000)[x]
    exact = (b + a * sp.exp(-(a + b) * t)) / (a + b)
    nets = [symnet.compile(own, [t, a, b]).jacobian([a, b]).fuse("native") for own in (solution, exact)]
    assert_allclose(*(net(doubles(0, 1e-7, 1e-6, 1, 9), 1e6, 3e6) for net in nets), rtol=1e-6)


def test_the_default_atol_suits_states_in_any_units():
    rhs = {z: -z / 1000, x: v, v: -4 * x}
    assert_allclose(on_tensors(ode(rhs, t, initial=[1e20, 1e-12, 0], **EXPLICIT)[x])(3.0), 1e-12 * math.cos(6), 1e-7)


def test_a_state_that_is_all_rounding_error_does_not_shorten_the_steps():
    rhs = {y: -y, x: v, v: sp.sin(y) ** 2 + sp.cos(y) ** 2 - 1}
    assert abs(on_tensors(ode(rhs, t, initial=[1, 1e-16, 0], max_steps=50, **EXPLICIT)[x], rewrite=False)(3.0)) < 1e-13


def test_a_bounce_and_its_derivatives():
    ball = ode({y: v, v: -g}, t, initial=[1, 0], events={y < 0: {v: -a * v}}, **EXPLICIT)[y]
    since = t - sp.sqrt(2 / g)
    nets = [on_tensors(own, [t, g, a]) for own in (ball, a * sp.sqrt(2 * g) * since - g * since**2 / 2)]
    assert_allclose(*(net([0.5, 1.0], 9.81, 0.8) for net in nets), rtol=1e-9)
    assert_allclose(*(net.jacobian()(1.0, 9.81, 0.8) for net in nets), rtol=1e-9)
    assert "without end" in symnet.why_nan(symnet.compile(ball, [t, g, a]), 10.0, 9.81, 0.8)


def test_a_stop_gives_the_time_of_an_event():
    clock = on_tensors(ode({y: v, v: -g, z: 1}, t, initial=[1, 0, 0], stop=y < 0, **EXPLICIT)[z], [t, g])
    assert_allclose(clock([0.1, 10, math.inf], 2.0), [0.1, 1, 1], rtol=1e-9)
    assert_allclose(clock.jacobian([g])([0.1, 10], 2.0)[:, 0], [0, -0.25], rtol=1e-9)


def test_doses_and_their_derivatives():
    level = ode({x: -k * x}, t, initial={x: 0}, doses={(0, 12): {x: a}, b: {x: 1}}, **EXPLICIT)[x]
    exact = sum(sp.Piecewise((d * sp.exp(-k * (t - at)), t >= at), (0, True)) for at, d in [(0, a), (12, a), (b, 1)])
    nets = [on_tensors(own, [t, k, a, b]) for own in (level, exact)]
    assert_allclose(*(net([0, 1, 12, 15.0], 0.1, 5.0, [[3.0], [12.0]]) for net in nets), rtol=1e-8)
    assert_allclose(*(net.jacobian([a, b])(15.0, 0.1, 5.0, 3.0) for net in nets), rtol=1e-7)


def test_a_narrow_pulse_is_not_stepped_over():
    pulse = sp.Piecewise((1, (t > 50) & (t < 50 + a)), (0, True))
    assert_allclose(on_tensors(ode({x: pulse}, t, initial={x: 0}, **EXPLICIT)[x])(1e-3, 100.0), 1e-3, rtol=1e-8)


def test_an_equation_of_second_order_with_initial_values_as_for_dsolve():
    q = sp.Function("q")
    initial = {q(1): 1, q(t).diff(t).subs(t, 1): 0}
    solution = ode(sp.Eq(a * q(t).diff(t, 2), -q(t)), t, initial=initial, **EXPLICIT)
    assert_allclose(on_tensors(sp.Array(list(solution.values())))(0.25, 2.0), [math.cos(2), -2 * math.sin(2)], 1e-7)


def test_lagranges_method_keeps_a_double_pendulums_energy():
    p, q = mechanics.dynamicsymbols("p q")
    kinetic = p.diff() ** 2 + q.diff() ** 2 / 2 + p.diff() * q.diff() * sp.cos(p - q)
    potential = -2 * sp.cos(p) - sp.cos(q)
    method = mechanics.LagrangesMethod(kinetic - potential, [p, q])
    with pytest.raises(symnet.SymnetError, match="form_lagranges_equations"):
        ode(method, t, initial={})
    method.form_lagranges_equations()
    solution = ode(method, t, initial={p: 1, q: 0, p.diff(): 0, q.diff(): 0}, **EXPLICIT)
    moving, total = on_tensors([own.subs(solution) for own in (kinetic, kinetic + potential)])(1.0)
    assert moving > 0.1
    assert_allclose(total, -2 * math.cos(1) - 1, rtol=1e-8)


def test_kanes_method():
    q, u = mechanics.dynamicsymbols("q u")
    frame, point = mechanics.ReferenceFrame("N"), mechanics.Point("P")
    point.set_vel(frame, u * frame.x)
    method = mechanics.KanesMethod(frame, [q], [u], [q.diff() - u])
    method.kanes_equations([mechanics.Particle("bob", point, a)], [(point, -k * q * frame.x)])
    assert_allclose(on_tensors(ode(method, t, initial={q: 1, u: 0}, **EXPLICIT)[q])(2.0, 8.0, 1.0), math.cos(2), 1e-7)


def test_complex_states():
    wave = ode({x: -sp.I * k * x}, t, initial={x: 1}, **EXPLICIT)[x]
    assert_allclose(on_tensors(wave)(2.0, 1.0), np.exp(-2j), rtol=1e-7)


def test_a_module_in_the_equations_gets_its_gradient():
    f, layer = sp.Function("f"), torch.nn.PReLU(init=0.5).double()
    net = symnet.compile(ode({x: f(x)}, t, initial={x: -1}, **EXPLICIT)[x], functions={f: layer})
    net(doubles(1, 2)).sum().backward()
    assert_allclose(layer.weight.grad, -math.exp(0.5) - 2 * math.e, rtol=1e-6)


def test_a_bad_row_is_nan_alone_and_says_why(logistic):
    inputs = 1.0, 1.0, [0.2, -5, math.nan]
    assert logistic(*inputs).isnan().tolist() == [False, True, True]
    fine, blown, missing = symnet.why_nan(logistic, *inputs)
    assert not fine and "blows up" in blown and "not a finite number" in missing


def test_ctrl_c_ends_a_long_solve():
    net = symnet.compile(ode({x: sp.cos(t)}, t, initial={x: 0}, max_steps=10**15, **EXPLICIT)[x])
    assert_allclose(net(1.0), math.sin(1), rtol=1e-7)
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for times in (1e12, [1e12] * 20):
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            with pytest.raises(KeyboardInterrupt):
                net(times)
    finally:
        signal.signal(signal.SIGALRM, previous)


f = sp.Function("f")


@pytest.mark.parametrize(
    ("rhs", "options", "message"),
    [
        ({x: y, y: -x}, {}, "y has no initial value"),
        ({x: y}, {"initial": {x: 1, y: 0}}, "y is in the initial values, but has no equation"),
        ({x: -x}, {"initial": [1, 2]}, "2 initial values"),
        ({x: "-x"}, {}, "derivative of x must be a SymPy expression"),
        ({x: -x}, {"rtol": -1}, "rtol"),
        ({x: -x}, {"method": "RK45"}, "no method 'RK45'"),
        ({x: -x}, {"stop": sp.Ne(x, 0)}, "cannot be an event"),
        ({x: -x}, {"doses": {x: {x: 1}}}, "depends on the solution"),
        ({x: -sp.Symbol("x", positive=True)}, {}, "two different x"),
        (sp.Eq(f(t).diff(t), f(t - 1)), {"initial": {f(t): 1}}, "no delay"),
        (sp.Eq(f(t).diff(t) ** 2, f(t)), {"initial": {f(t): 1}}, "not linear"),
    ],
)
def test_bad_input_is_named(rhs, options, message):
    with pytest.raises(symnet.SymnetError, match=message):
        ode(rhs, t, **{"initial": {x: 1}} | options)
