import dataclasses
import math
import pickle

import numpy as np
import pytest
import sympy as sp
import torch

import symnet
from symnet.compiler.compiled import Compiled
from symnet.compiler.ir.attributes import Element
from symnet.compiler.ir.graph import Graph
from symnet.compiler.operators.philox import words
from symnet.module import Net
from tests.backends import HAS_C_COMPILER, doubles, on_all_backends, using
from tests.native.test_export import assert_exported

x, y, w, t, mu, sigma, x0, rho = sp.symbols("x y w t mu sigma x0 rho")
path = sp.Symbol("path", integer=True)
# Counter, key and result, from tests/kat_vectors of Random123 (D. E. Shaw Research), for philox4x32 with 10 rounds.
KNOWN_ANSWERS = [
    [int(word, 16) for word in line.split()]
    for line in (
        "00000000 00000000 00000000 00000000 00000000 00000000 6627e8d5 e169c58d bc57ac4c 9b00dbd8",
        "ffffffff ffffffff ffffffff ffffffff ffffffff ffffffff 408f276d 41c83b0e a20bc7c6 6d5451fd",
        "243f6a88 85a308d3 13198a2e 03707344 a4093822 299f31d0 d16cfe09 94fdcceb 5001e420 24126ea1",
    )
]


def solution(drift, diffusion, initial, step=0.01, **options):
    return symnet.sde(drift, diffusion, t, initial=initial, path=path, step=step, **options)


def gbm(step=0.01, **options):
    return solution({x: mu * x}, {x: sigma * x}, {x: x0}, step, **options)[x]


def wiener(step=0.01, **options):
    return solution({w: 0}, {w: 1}, {w: 0}, step, **options)[w]


def close(actual, expected, rtol=1e-12, atol=1e-13):
    np.testing.assert_allclose(
        *(torch.as_tensor(a, dtype=torch.float64).detach() for a in (actual, expected)), rtol, atol
    )


def assert_mean(draws, expected, bias=0.0):
    """Within four standard errors, and the scheme's own relative bias."""
    expected = torch.as_tensor(expected, dtype=draws.dtype)
    assert ((draws.mean(0) - expected).abs() <= 4 * draws.std(0) / len(draws) ** 0.5 + bias * expected.abs()).all()


def box_muller(block):
    pairs = [(math.sqrt(-2 * math.log((u + 0.5) / 2**32)), math.tau * v / 2**32) for u, v in (block[:2], block[2:])]
    return [radius * turn(angle) for radius, angle in pairs for turn in (math.cos, math.sin)]


def test_the_generator_gives_its_known_answers():
    table = torch.tensor(KNOWN_ANSWERS).T
    assert torch.equal(torch.stack(words(*table[:6])), table[6:])


@pytest.mark.skipif(not HAS_C_COMPILER, reason="needs a C compiler")
def test_native_code_gives_the_known_answers():
    """To 13 digits, the normals show every bit of the words."""
    net = symnet.compile(["a", "b", "c", "d"], list("abcdef"))
    graph = Graph()
    block = graph.call("philox", *(graph.add("input", (), Element(slot)) for slot in range(6)))
    graph.outputs = tuple(graph.add("item", (block,), place) for place in range(4))
    formula = dataclasses.replace(net.compiled.formula, graph=graph)
    compiled = Compiled.from_formula(formula, net.compiled.settings, net.units, exact=True)
    fused = Net(compiled, net.units, net.params, net.functions, fusion="native")
    assert fused.backend == "native"
    close(fused(*torch.tensor(KNOWN_ANSWERS).T[:6]), [box_muller(row[6:]) for row in KNOWN_ANSWERS])


@on_all_backends
def test_a_path_is_the_generator_keyed_by_its_number(backend):
    net = using(backend, symnet.compile(wiener(1), [t, path]))
    assert net.backend == backend
    close(net(doubles(1, 2, 3, 4), 0), np.cumsum(box_muller(KNOWN_ANSWERS[0][6:])))
    paths = [5, -1, -(2**40) - 3, 2**32, 2**53 - 1, *range(1000, 1200)]
    blocks = [words(*torch.tensor([1, 0, 0, 0, p % 2**32, p % 2**64 >> 32])) for p in paths]
    close(net(6, paths) - net(5, paths), [box_muller([word.item() for word in block])[1] for block in blocks])


@on_all_backends
def test_results_repeat_in_any_batch_and_dtype(backend):
    plain = symnet.compile(gbm(), [t, path, mu, sigma, x0])
    net, times, paths = using(backend, plain), doubles(0, 0.003, 0.07, 0.3, 0.517)[:, None], torch.arange(-3, 34)
    table = net(times, paths, 0.1, 0.4, 2)
    close(table, plain(times, paths, 0.1, 0.4, 2))
    assert (table[0] == 2).all() and table[4, 9] == net(0.517, 6, 0.1, 0.4, 2)
    assert torch.equal(table.flip(1)[3], net(0.3, paths.flip(0), 0.1, 0.4, 2))
    single = net(times.float(), paths, 0.1, 0.4, 2)
    assert single.dtype == torch.float32
    close(single, table, 1e-5)


@pytest.mark.skipif(not HAS_C_COMPILER, reason="needs a C compiler")
def test_results_repeat_on_any_number_of_threads():
    net, before, found = symnet.compile(wiener(), [t, path]).fuse("native"), torch.get_num_threads(), []
    for threads in (1, 3, before):
        torch.set_num_threads(threads)
        found.append(net(1, torch.arange(20_001)))
    assert torch.equal(found[0], found[1])


def test_times_between_steps_lie_on_one_brownian_path():
    times = doubles(0.02, 0.25, 0.4, 0.5, 0.77)
    draws = symnet.compile(wiener(0.25), [t, path]).fuse()(times, torch.arange(40_000)[:, None])
    assert_mean(draws[:, :, None] * draws[:, None], torch.minimum(times, times[:, None]))
    assert_mean(draws**4, 3 * times**2)


def test_geometric_brownian_motion_and_its_gradients():
    X = gbm()
    net = symnet.compile([X, X**2], [t, path, mu, sigma, x0]).fuse()
    exact = symnet.compile([x0 * sp.exp(mu * t), x0**2 * sp.exp((2 * mu + sigma**2) * t)], net.inputs)
    assert_mean(net(1.5, torch.arange(40_000), 0.2, 0.3, 2), exact(1.5, 0, 0.2, 0.3, 2), 0.003)
    slopes = net.jacobian()(1.5, torch.arange(40_000), 0.2, 0.3, 2)
    assert_mean(slopes, exact.jacobian()(1.5, 0, 0.2, 0.3, 2), 0.01)
    close(net.jacobian([t])(0, 1, 0.2, 0.3, 2)[0], [0.4])


def test_ornstein_uhlenbeck_and_its_gradients():
    X = solution({x: mu * (1 - x)}, {x: sigma}, {x: x0}, 0.002, start=1)[x]
    mean = 1 + (x0 - 1) * sp.exp(-mu * (t - 1))
    net = symnet.compile([X, (X - mean) ** 2], [t, path, mu, sigma, x0]).fuse()
    exact = symnet.compile([mean, sigma**2 * (1 - sp.exp(-2 * mu * (t - 1))) / (2 * mu)], net.inputs)
    for ours, theirs in ((net, exact), (net.jacobian(), exact.jacobian())):
        assert_mean(ours(1.5, torch.arange(20_000), 2, 0.7, 3), theirs(1.5, 0, 2, 0.7, 3), 0.005)


@pytest.mark.parametrize(("method", "order"), [("euler", 0.5), ("milstein", 1), ("auto", 1)])
def test_strong_orders(method, order):
    step, steps = sp.Symbol("step"), 2.0 ** -np.arange(4, 10)
    error = abs(gbm(step, method=method) - x0 * sp.exp((mu - sigma**2 / 2) * t + sigma * wiener(step)))
    errors = symnet.compile(error).fuse()(t=1, path=torch.arange(4000), mu=0.5, sigma=0.8, x0=1, step=steps[:, None])
    assert np.polyfit(np.log(steps), errors.mean(1).log(), 1)[0] == pytest.approx(order, abs=0.05)


def test_milstein_with_correlated_noise_has_order_one_on_a_shared_path():
    def system(substeps):
        options = {"substeps": substeps, "correlation": {(x, y): -0.6}, "method": "milstein"}
        return solution({x: -y, y: x}, {x: x / 2, y: y}, [1, 2], substeps / 512, **options)[x]

    fine, *coarse = symnet.compile([system(n) for n in (1, 8, 32)]).fuse()(t=1, path=torch.arange(2000)).T
    errors = [(draws - fine).abs().mean() for draws in coarse]
    assert 3.7 < errors[1] / errors[0] < 4.8
    same = symnet.compile([wiener(0.01), wiener(0.03, substeps=3)], [t, path])(doubles(0.06, 0.1, 0.125), 7)
    close(same[:, 0], same[:, 1])


def test_correlated_and_shared_noise():
    pair = solution({x: 0, y: 0}, {x: 2, y: 3}, {x: 0, y: 0}, 0.5, correlation={(x, y): rho})
    net = symnet.compile([pair[x] * pair[y], pair[y] ** 2], [t, path, rho])
    assert_mean(net(1, torch.arange(20_000), -0.7), [-4.2, 9])
    assert_mean(net.jacobian([rho])(1, torch.arange(20_000), -0.7)[..., 0], [6, 0])
    for diffusion, options in (
        ({x: [2], y: [3]}, {}),
        (sp.Matrix([[2, 0], [3, 0]]), {}),
        ({x: 2, y: 3}, {"correlation": {("x", "y"): 1}}),
    ):
        pair = solution({x: 0, y: 0}, diffusion, [0, 0], **options)
        close(*symnet.compile([pair[x] / 2, pair[y] / 3])(t=0.1, path=3))


def test_noise_that_does_not_commute_gets_euler():
    arguments = {x: 0, y: 0}, {x: y * x, y: 1}, [1, 0]
    close(*symnet.compile([solution(*arguments, method=method)[x] for method in ("auto", "euler")])(t=0.1, path=1))
    with pytest.raises(symnet.SymnetError, match="noise that commutes"):
        solution(*arguments, method="milstein")


@on_all_backends
def test_pathwise_derivatives(backend):
    found = solution({x: y, y: -mu * sp.sin(x) + sp.cos(t)}, {y: sigma * (1 + y**2) ** 0.5}, [x0, 0.1], 0.05)
    net = using(backend, symnet.compile(found[x] * found[y], [t, path, mu, sigma, x0]))
    given = [doubles(value, grad=True) for value in (1.3, 0.4, 0.7)]
    assert torch.autograd.gradcheck(lambda *values: net(doubles(0.2, 0.33), 5, *values), given)
    if backend == "torch":
        assert torch.autograd.gradgradcheck(lambda *values: net(0.12, 5, *values), given)


def test_a_square_root_at_and_below_zero():
    X = solution({x: mu * (0.04 - x)}, {x: sigma * sp.sqrt(sp.Max(x, 0))}, {x: 0})[x]
    net = symnet.compile(X, [t, path, mu, sigma]).fuse()
    assert_mean(net(1, torch.arange(10_000), 1, 0.6), 0.04 * (1 - math.exp(-1)), 0.01)
    assert net.jacobian([mu, sigma])(1, torch.arange(1000), 1, 0.6).isfinite().all()


def test_it_is_an_ordinary_expression(tmp_path):
    X = gbm(0.1)
    assert X.free_symbols == {t, path, mu, sigma, x0} and str(X) == "sde[x](t, path)" and "path" in sp.latex(X)
    net = symnet.compile(X, [t, path, mu, sigma, x0])
    point = 0.55, 3, 0.1, 0.4, 2
    assert net.to_sympy() == X
    symnet.save(net, tmp_path / "sde.symnet")
    for copy in (
        symnet.load(tmp_path / "sde.symnet"),
        pickle.loads(pickle.dumps(net)),
        symnet.compile(symnet.to_dag(X, net.inputs)),
    ):
        assert copy(*point) == net(*point) and copy.to_sympy() == X
    close(symnet.compile(X.subs(dict(zip(net.inputs, point, strict=True))))(), net(*point))
    close(symnet.compile(X.diff(sigma), net.inputs)(*point), net.jacobian([sigma])(*point)[0])
    close(symnet.compile(net.jacobian().to_sympy(), net.inputs)(*point), net.jacobian()(*point))
    average = symnet.compile(sp.Sum(X, (path, 0, 4999)) / 5000, [t, mu, sigma, x0])
    close(average(0.55, 0.1, 0.4, 2), net(0.55, torch.arange(5000), 0.1, 0.4, 2).mean())


def test_fit_and_a_network_as_drift():
    X, times = gbm(0.05), np.linspace(0.1, 1, 10)
    data = {"t": times, "path": np.arange(10) % 3}
    data["y"] = symnet.compile(X)(data | {"mu": 0.3, "sigma": 0.5, "x0": 2}).numpy()
    fit = symnet.fit(X, data, "y", start={"mu": 0.1, "sigma": 0.2, "x0": 1})
    assert fit.params == pytest.approx({"mu": 0.3, "sigma": 0.5, "x0": 2})
    f, layer = sp.Function("f"), torch.nn.Linear(1, 1, bias=False).double()
    neural = symnet.compile(solution({x: f(x)}, {x: 0.5 * x}, {x: 2}, 0.05)[x], [t, path], functions={f: layer})
    neural(0.5, torch.arange(3)).sum().backward()
    expected = symnet.compile(X).jacobian([mu])(t=0.5, path=torch.arange(3), mu=layer.weight.item(), sigma=0.5, x0=2)
    close(layer.weight.grad.sum(), expected.sum())


@pytest.mark.skipif(not HAS_C_COMPILER, reason="needs a C compiler")
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float32, 1e-5)])
def test_exported_c_follows_the_same_paths(dtype, tolerance):
    net = symnet.compile(solution({x: -x}, {x: sp.cos(x)}, [1], 0.1)[x], [t, path])
    rows = torch.tensor([[0.05, 1, 0.77, 1], [0, -7, 2**23, 2**40 if dtype is torch.float64 else 9]], dtype=dtype)
    assert_exported(net, *rows, tolerance=tolerance)


def test_verify():
    found = solution({x: y, y: -mu * sp.sin(x)}, {y: sigma * sp.cos(y)}, [1, 0], 0.1)
    net = symnet.compile(found[x])
    report = symnet.verify(net, {"t": (0, 1), "path": (-5, 10**6), "mu": (1, 2), "sigma": (0, 1)}, samples=8)
    assert report.ok, report


@on_all_backends
def test_a_bad_row_is_nan_with_a_reason(backend):
    X = symnet.sde({x: mu * x**3}, {x: 0.1}, t, initial={x: 1}, path=path / 2, step=sigma - 1)[x]
    net = using(backend, symnet.compile(X, [t, path, sigma, mu]))
    rows = [1, 1, 1, -1, math.inf, 1e12, 1], [2, 1, 2, 2, 2, 2, 2], [1.1, 1.1, 1, *[1.1] * 4], [*[-1] * 6, 1e3]
    assert net(*rows).isnan().tolist() == [False, *[True] * 6]
    expected = "", "path", "step is", "before", "more than", "more than", "overflows"
    assert all(word in reason for word, reason in zip(expected, symnet.why_nan(net, *rows), strict=True))


@on_all_backends
def test_a_bad_path_or_step_in_a_call_is_an_error(backend):
    net = using(backend, symnet.compile(wiener(sigma), [t, path, sigma]))
    for call in (net, net.numpy()):
        with pytest.raises(symnet.SymnetError, match=r"path is the path .* whole number .* not 1\.5"):
            call(np.ones(2), np.array([1, 1.5]), np.ones(2))
    with pytest.raises(symnet.SymnetError, match=r"2\^24 in a float32 call"):
        net(t=torch.ones(1), path=2**24 + 1, sigma=1)
    with pytest.raises(symnet.SymnetError, match=r"sigma is the step .* positive, not 0"):
        net({t: 1, path: 1, sigma: 0})
    with pytest.raises(symnet.SymnetError, match=r"sigma is the step .* positive, not -1"):
        using(backend, symnet.compile(wiener(sigma), [t, path], parameters={sigma: -1}))(1, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"step": step}, "step must be positive") for step in (0, -0.1, math.nan, math.inf)),
        ({"path": 1.5}, "path must be"),
        ({"step": x}, "cannot depend on the state x"),
        ({"initial": {x: 0}}, "no initial value for y, w"),
        ({"diffusion": {mu: 1}}, "names mu, which has no equation"),
        ({"diffusion": {x: "y"}}, "must be a SymPy expression"),
        ({"diffusion": {x: [1, 2], y: [1]}}, "differ in length"),
        ({"correlation": {(x, y): -1.1}}, "correlation of x and y is -1.1"),
        ({"correlation": {(x, y): 0.9, (y, w): 0.9}}, "not positive semidefinite"),
        ({"method": "heun"}, "method must be"),
        ({"substeps": 0}, "substeps must be"),
        ({"drift": x}, "drift must be a dict"),
    ],
)
def test_bad_input(options, message):
    usual = {"drift": {x: 0, y: 0, w: 0}, "diffusion": [1, 1, 1], "initial": [0, 0, 0], "step": 0.1}
    with pytest.raises(symnet.SymnetError, match=message):
        symnet.sde(**({"t": t, "path": path} | usual | options))
