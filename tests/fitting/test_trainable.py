"""`trainable="floats"` and `trainable="units"`."""

import copy

import pytest
import sympy as sp
import torch

import symnet

x, y = sp.symbols("x y", real=True)
X = torch.linspace(-2, 2, 40, dtype=torch.float64)
Y = torch.linspace(0.5, 3, 40, dtype=torch.float64).roll(17)


def starts(expr, **options):
    return sorted(value.item() for value in symnet.compile(expr, trainable="floats", **options).params.values())


def by_sympy(expr, xs=X, ys=Y):
    values = [
        complex(expr.subs({s: {"x": a, "y": b}[s.name] for s in expr.free_symbols}))
        for a, b in zip(xs.tolist(), ys.tolist(), strict=True)
    ]
    return torch.tensor(values, dtype=torch.complex128)


def shaken(net, seed=0):
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in net.parameters():
            parameter += 0.05 * torch.randn(parameter.shape, generator=generator, dtype=parameter.dtype)
    return net


@pytest.mark.parametrize(
    ("expr", "expected"),
    [
        (1.0 * x + 1.0 * y, [1.0, 1.0]),
        ("1.0*x + 1.0*y", [1.0, 1.0]),
        (sp.sin(1.5 * x) + sp.cos(1.5 * x), [1.5]),
        ("sin(1.5*x) + cos(1.5*x)", [1.5]),
        ("sin(1.5*x) + cos(1.5*y)", [1.5, 1.5]),
        (sp.sqrt(2.5 * y + 1) * sp.pi / 3 + x**2, [2.5]),
        (sp.Piecewise((0.5, x < 1.5), (2.5 * x, True)), [2.5]),
        (sp.Piecewise((-0.5, x < 1.5), (2.5 * x, True)), [2.5]),
        ("Piecewise((-0.5, x < 1.5), (2.5*x, x < 3), (0.25, True))", [2.5]),
        (sp.floor(1.5 * x) + sp.ceiling(y + 0.5) * 3.5, [3.5]),
        (sp.Piecewise((1.5 * x, 1.5 * x > 0.25), (0, True)), [1.5]),
        (sp.Derivative(sp.sin(1.5 * x), x), [1.5]),
        (sp.Sum(1.5 * x ** sp.Symbol("i"), (sp.Symbol("i"), 1, 3)), [1.5]),
        ([1.0, 1.0, x], [1.0, 1.0]),
        (sp.Matrix([1.0, 1.0, x]), [1.0, 1.0]),
        ("x - 2.5", [-2.5]),
        ("x^-2.0", [-2.0]),
        ("-1.5*x", [-1.5]),
    ],
    ids=str,
)
def test_which_floats_become_parameters(expr, expected):
    assert [abs(value) for value in starts(expr)] == [abs(value) for value in expected]


def test_floats_skip_names_in_use():
    assert list(symnet.compile("c0*1.5 + c2*2.5 + 3.5", parameters={"c2": 1}, trainable="floats").params) == [
        "c2",
        "c1",
        "c3",
        "c4",
    ]


FORMULAS = [
    x**2.0 + 3.0 * x**3.0 / y,
    "x^-2.0 + (x - y)^2.0 - y^0.5",
    x,
    -x,
    2 * x,
    x**2 * y - x / y + 3,
    1.5 * sp.sin(2 * x + y) ** 2 / (1 + x**2),
    sp.sqrt(y) * x**3 - sp.pi * sp.exp(-(x**2) / 2),
    sp.Piecewise((sp.sqrt(x) * y, x > 0), (x**2 - 1, True)),
    sp.Piecewise((x + 1, x + 1 > y**2), (2 * y, True)),
    sp.Derivative(x**3 * y + 1.5 * x**2.0, x),
    sp.sqrt(sp.Max(0, x)) + y,
    sp.floor(2 * x) * y + sp.Abs(x - y),
    sp.sqrt(x**2 + y**2),
    (x - 4) ** -3 * y**x,
    sp.I * x**2 + 2.5 * y / (x + sp.I),
]


@pytest.mark.parametrize("trainable", ["floats", "units", ("floats", "units")], ids=str)
@pytest.mark.parametrize("expr", FORMULAS, ids=str)
def test_starts_unchanged_and_reads_back_what_it_computes(expr, trainable):
    inputs = ["x", "y"]
    net = symnet.compile(expr, inputs, trainable=trainable)
    torch.testing.assert_close(net(X, Y), symnet.compile(expr, inputs)(X, Y), rtol=1e-14, atol=1e-14)
    result = shaken(net)(X, Y)
    assert result.isfinite().all()
    read_back = by_sympy(net.to_sympy().doit(), X[::8], Y[::8])
    torch.testing.assert_close(result[::8].to(torch.complex128), read_back, rtol=1e-12, atol=1e-12)
    torch.testing.assert_close(net.fuse("torch")(X, Y), result, rtol=1e-13, atol=1e-13)
    if parameters := list(net.parameters()):
        # Every parameter has a gradient, as DistributedDataParallel demands.
        assert all(slope.isfinite().all() for slope in torch.autograd.grad(result.abs().sum(), parameters))


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("expr", [x**2 * y + x**3, x * y, x**2.0 * y + x**1.0, sp.sqrt(sp.Max(0, x)) * y], ids=str)
def test_gradients_at_zero_are_those_of_the_plain_formula(expr, fused):
    net = symnet.compile(expr, trainable=("floats", "units"))
    net = net.fuse("torch") if fused else net
    point = torch.tensor([-1.0 if expr.has(sp.Max) else 0.0], dtype=torch.float64, requires_grad=True)
    (expected,) = torch.autograd.grad(symnet.compile(expr)(point, 2.0), point)
    slope, *others = torch.autograd.grad(net(point, 2.0), [point, *net.parameters()])
    assert slope == expected
    assert all(other.isfinite().all() for other in others)


@pytest.mark.parametrize("expr", [x * y, x**2 * y + x, x**3], ids=str)
def test_higher_derivatives_at_zero_are_right_and_can_be_trained_on(expr):
    net = symnet.compile(expr, [x, y], trainable="units")
    points = torch.tensor([0.0, 1.0], dtype=torch.float64, requires_grad=True)
    derivative = net(points, 2.0)
    for order in range(1, 5):
        (derivative,) = torch.autograd.grad(derivative.sum(), points, create_graph=True)
        assert derivative[0] == float(expr.diff(x, order).subs({x: 0, y: 2}))
        slopes = torch.autograd.grad(derivative.sum(), list(net.parameters()), retain_graph=True, allow_unused=True)
        assert all(slope is None or slope.isfinite().all() for slope in slopes)


def test_units_get_real_gradients():
    net = symnet.compile(x**2 * y + x, trainable="units")
    net(X, Y).sum().backward()
    slopes = torch.cat([parameter.grad for parameter in net.parameters()])
    term = X**2 * Y
    expected = torch.stack([(term * X.abs().log()).sum(), (term * Y.log()).sum(), X.sum(), term.sum()])
    torch.testing.assert_close(slopes.sort().values, expected.sort().values)


@pytest.mark.parametrize(
    ("written", "truth"),
    [
        (x**2, X.abs() ** 2.6),
        (x + y, X - Y),
        (x * y, X / Y),
        (x * y, Y / X),
        (x * y + x, X / Y - X),
        (sp.exp(-y) * x, torch.exp(Y) * X),
        (3 * x**3, -3 * X.sign() * X.abs() ** 0.5),
    ],
    ids=lambda value: str(value) if isinstance(value, sp.Basic) else "",
)
def test_signs_flip_and_exponents_move_anywhere(written, truth):
    net = symnet.compile(written, [x, y], trainable="units")
    assert symnet.fit(net, {x: X, y: Y}, truth).loss < 1e-20


@pytest.mark.parametrize(
    "make", [lambda p: torch.optim.Adam(p, 0.1), lambda p: torch.optim.SGD(p, 0.02, momentum=0.8), torch.optim.LBFGS]
)
def test_any_optimiser_tunes_the_units(make):
    net = symnet.compile(x**2 + y, trainable="units")
    optimiser, truth = make(net.parameters()), X.abs() ** 2.6 - Y

    def closure():
        optimiser.zero_grad()
        loss = (net(X, Y) - truth).square().mean()
        loss.backward()
        return loss

    for _ in range(5 if isinstance(optimiser, torch.optim.LBFGS) else 500):
        optimiser.step(closure)
    assert closure() < 1e-4


def test_reads_back_with_the_users_symbols():
    r = sp.Symbol("r", positive=True)
    expr = x / r**2 + sp.pi
    net = symnet.compile(expr, trainable="units")
    assert net.to_sympy() == expr
    tuned = shaken(net).to_sympy()
    assert tuned.free_symbols == {x, r}
    assert {magnitude.args[0] for magnitude in tuned.atoms(sp.Abs)} == {x}


def test_tuned_modules_save_load_and_copy(tmp_path):
    def build():
        return symnet.compile(1.5 * x**2 / y - sp.sin(x), trainable=("floats", "units"))

    net, other = shaken(build()), build()
    symnet.save(net, tmp_path / "tuned.symnet")
    other.load_state_dict(net.state_dict())
    for twin in (symnet.load(tmp_path / "tuned.symnet"), other, copy.deepcopy(net)):
        assert torch.equal(twin(X, Y), net(X, Y))
        assert twin.to_sympy() == net.to_sympy()


def test_a_fused_module_trains_the_same_weights():
    net = symnet.compile(x**2, trainable="units")
    symnet.fit(net.fuse("torch"), X, X.abs() ** 2.6)
    torch.testing.assert_close(net(X), X.abs() ** 2.6)


def test_a_root_of_a_negative_number_stays_nan():
    assert symnet.compile(sp.sqrt(x), trainable="units")(-1.0).isnan()
    assert symnet.compile(x**0.5, trainable="floats")(-1.0).isnan()


def test_a_float_past_the_range_of_float64_keeps_its_digits():
    huge = sp.exp(sp.Float(800.0))
    assert symnet.compile(x + huge)(1.0) == torch.inf
    assert symnet.compile(x + sp.log(huge, evaluate=False))(1.0) == 801
