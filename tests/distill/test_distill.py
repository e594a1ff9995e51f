import contextlib
import copy
import io
import json
import pickle

import numpy as np
import pandas as pd
import pytest
import sympy as sp
import torch
from torch import nn

import symnet
from symnet.regression.search import Search
from symnet.regression.smooth_error import intrinsic_dimension

x0, x1, x2 = sp.symbols("x0:3")
QUICK = {"max_evaluations": 800, "progress": False}


def uniform(*shape, low=1.0, high=3.0):
    return low + (high - low) * torch.rand(*shape, generator=torch.Generator().manual_seed(0))


def law(x):
    return x[..., :1] / (1 + x[..., 1:] ** 2)


def with_smooth_error(share):
    """The law, plus waves that are this share of its spread."""
    size = share * law(uniform(300, 2)).std() / 0.7
    return lambda x: law(x) + size * torch.sin(3 * x[..., :1] + 2 * x[..., 1:] ** 2)


def trained(model, loss, steps):
    optimiser = torch.optim.LBFGS(model.parameters(), max_iter=steps, line_search_fn="strong_wolfe", tolerance_change=0)

    def closure():
        optimiser.zero_grad()
        (value := 1e3 * loss(model)).backward()
        return value

    optimiser.step(closure)
    optimiser.zero_grad()
    return model


@pytest.fixture(scope="module")
def network():
    torch.manual_seed(0)
    x, model = uniform(300, 2), nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 1))
    return trained(model, lambda net: (net(x) - law(x)).square().mean(), 150)


@pytest.fixture(scope="module")
def result(network):
    return symnet.distill(network, uniform(300, 2), max_evaluations=2500, progress=False)


def test_a_network_gives_its_law_and_not_its_own_error(network, result):
    assert result.expr == x0 / (1 + x1**2) and result.complexity == 7
    assert min(each.loss for each in result.front) < result.loss
    x = uniform(300, 2)
    share = ((network(x) - law(x)).square().mean().sqrt() / network(x).std()).item()
    assert result.status == "approximate" and f"differs from the model by {100 * share:.2g}%" in result.message
    assert "may be the model's own error" in result.message


@pytest.mark.parametrize("share", [0.001, 0.03])
def test_the_law_wins_whatever_the_size_of_the_error(share):
    assert symnet.distill(with_smooth_error(share), uniform(300, 2), **QUICK).expr == x0 / (1 + x1**2)


def test_a_small_term_of_an_exact_function_is_kept():
    found = symnet.distill(lambda x: x[:, 0] * x[:, 1] + 0.002 * x[:, 2], uniform(200, 3), **QUICK)
    assert found.status == "exact" and found.expr.coeff(x2) == pytest.approx(0.002, rel=1e-3)


def test_a_model_with_no_law_gets_an_approximation_that_is_called_one():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(3, 32), nn.Tanh(), nn.Linear(32, 1)), uniform(300, 3, low=-2, high=2)
    found = symnet.distill(model, x, max_evaluations=2500, progress=False)
    assert found.status == "approximate" and found.message.startswith("only an approximation")
    assert (found.net(x) - model(x)).std() < 0.1 * model(x).std()


def test_the_module_is_made_of_units_and_has_the_models_shapes(network, result):
    for shape in [(2,), (5, 2), (4, 3, 2)]:
        got, wanted = result.net(uniform(*shape)), network(uniform(*shape))
        assert got.shape == wanted.shape and got.dtype == wanted.dtype
    assert {p.dtype for p in result.net.parameters()} == {torch.float32}
    assert result.front[0].net(uniform(5, 2)).shape == (5, 1)
    changed = copy.deepcopy(result.net).unfreeze()
    with torch.no_grad():
        changed.units["add"].W_hat.mul_(0.01)
    assert not torch.allclose(changed(uniform(5, 2)), result.net(uniform(5, 2)), rtol=0.01)


def test_the_module_trains_on_and_is_stored_like_any_other(result):
    x, net = uniform(100, 2), copy.deepcopy(result.net)
    wanted = 1.5 * x[:, :1] / (1 + 0.7 * x[:, 1:] ** 2)
    trained(net, lambda net: (net(x) - wanted).square().mean(), 30)
    assert torch.allclose(net(x), wanted, rtol=1e-3)
    torch.save(net, file := io.BytesIO())
    loaded, fresh = torch.load(io.BytesIO(file.getvalue()), weights_only=False), pickle.loads(pickle.dumps(result)).net
    fresh.load_state_dict(net.state_dict())
    assert torch.equal(loaded(x), net(x)) and torch.equal(fresh(x), net(x))


def test_the_result_is_a_discovery(result):
    assert result.predict([[1, 2]]) == pytest.approx([0.2])
    assert json.loads(json.dumps(result.to_dict()))["expr"] == "x0/(x1**2 + 1)"
    assert "x_{0}" in result.latex() and result._repr_html_()


def test_standard_errors_allow_for_the_error_being_smooth():
    model = with_smooth_error(0.02)
    [(value, error)] = symnet.distill(lambda x: 1.37 * model(x), uniform(2000, 2), **QUICK).numbers
    assert abs(value - 1.37) < 2 * error < 0.02


CALLS = {
    "no last axis": (lambda x: x[..., 0] * x[..., 1], (uniform(60, 2),)),
    "batch axes": (lambda x: x[..., :1] * x[..., 1:], (uniform(6, 10, 2),)),
    "one vector": (lambda x: 2 * x**2, (uniform(60).double(),)),
    "two tensors": (lambda x, u: x[:, 1] / u, (uniform(60, 2), uniform(60).flip(0))),
    "time and state": (lambda t, y: -y.flip(-1), (torch.tensor(0.0), uniform(60, 2))),
    "matrix": (lambda x: x[:, :, None] * x[:, None], (uniform(60, 2),)),
    "tuple": (lambda x: (x[:, 0] ** 2, x.sum(1)), (uniform(60, 2),)),
    "dict": (lambda x: {"mean": x[:, :1], "scale": 1 / x[:, 1]}, (uniform(60, 2),)),
    "in place": (lambda x: x.mul_(2)[:, 0], (uniform(60, 2),)),
}


@pytest.mark.parametrize("name", CALLS)
def test_the_module_takes_the_models_call(name):
    model, args = CALLS[name]
    found = symnet.distill(model, args, **QUICK)
    got = pickle.loads(pickle.dumps(found.net))(*args)
    wanted = model(*[arg.clone() for arg in args])
    assert found.status == "exact" and type(got) is type(wanted)
    torch.testing.assert_close(got, wanted)


def test_several_outputs_get_a_discovery_each():
    found = symnet.distill(lambda x: torch.cat([x[:, :1] * x[:, 1:], 0 * x[:, :1] + 2], 1), uniform(60, 2), **QUICK)
    assert found.expr == [x0 * x1, 2] and [each.status for each in found.outputs] == ["exact", "constant"]
    assert found.status == "exact" and "output 1: the model's output is constant" in found.message
    assert found.predict([[2, 3]]).tolist() == [[6, 2]] and found.outputs[0].net(uniform(5, 2)).shape == (5,)


def test_inputs_may_be_arrays_integers_or_frames_and_may_have_names():
    model, whole = nn.Linear(2, 1, bias=False), np.random.default_rng(0).integers(1, 20, (60, 2))
    model.weight.data = torch.tensor([[1.0, -2.0]])
    assert symnet.distill(model, whole, **QUICK).expr == x0 - 2 * x1
    assert str(symnet.distill(model, pd.DataFrame(whole, columns=["a", "y"]), **QUICK).expr) == "a - 2*y"
    named = symnet.distill(model, whole.tolist(), names=["c0", "b"], **QUICK)
    assert str(named.expr) == "-2*b + c0" and named.net(torch.tensor([5.0, 1])).tolist() == [3]


def test_one_array_serves_a_model_of_several_tensors_and_a_vector_one_of_a_column():
    x, line = uniform(60, 2), nn.Linear(1, 1)
    assert symnet.distill(lambda a, b: a / b, x, **QUICK).net(x[:, 0], x[:, 1]).shape == (60,)
    torch.testing.assert_close(
        symnet.distill(lambda x: line(x), x[:, 0].double().numpy(), **QUICK).net(x[:, :1]), line(x[:, :1])
    )


def test_the_inputs_of_an_inner_module_are_recorded():
    class Square(nn.Module):
        def forward(self, u):
            return u * abs(u)

    square, u = Square(), uniform(60, low=-2, high=2)
    whole = symnet.compile("x + f(2*x)", functions={"f": square})
    found = symnet.distill(square, lambda: whole(u), **QUICK)
    assert found.residuals.shape == (60,) and torch.allclose(found.net(5 * u), square(5 * u))
    measured = u + 6 * square(u)
    tuned = symnet.distill(square, loss=lambda: (whole(u) - measured).square().mean(), **QUICK)
    assert torch.allclose(tuned.net(u), 1.5 * square(u), rtol=1e-3)


def test_the_model_is_left_unchanged():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1)), uniform(80, 2)
    model[0].eval()
    before, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    found = symnet.distill(model, x, loss=lambda: (model(x) + 0 * torch.rand(1)).square().mean(), **QUICK)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert [each.training for each in model] == [False, True, True, True] and "forward" not in vars(model)
    assert all(p.grad is None for p in model.parameters()) and torch.equal(torch.get_rng_state(), random)
    assert found.net(x).shape == (80, 1)


def test_a_form_and_constraints_are_kept(network):
    x = uniform(300, 2)
    found = symnet.distill(network, x, form="x0*f(x1)", constraints="f(x1) >= 0", max_evaluations=1500, progress=False)
    assert found.functions["f"](x1) == 1 / (1 + x1**2) and found.net(x).shape == (300, 1)
    assert found.status == "approximate" and "differs from the model" in found.message


def test_rows_that_are_not_finite_are_left_out_and_counted():
    x = uniform(100, 1, low=-1)
    found = symnet.distill(torch.log, x, **QUICK)
    assert found.expr == sp.log(x0) and f"{int((x < 0).sum())} of 100 rows were left out" in found.message


def test_an_interruption_returns_the_best_so_far(monkeypatch):
    run, steps = Search.run, iter(range(30))

    def interrupted(search):
        for _ in run(search):
            if next(steps, None) == 29:
                raise KeyboardInterrupt
            yield

    monkeypatch.setattr(Search, "run", interrupted)
    found = symnet.distill(lambda x: with_smooth_error(0.01)(x).expand(-1, 2), uniform(100, 2), progress=False)
    assert [each.stopped for each in found.outputs] == ["interrupted"] * 2 and found.outputs[1].evaluations < 200
    assert found.net(uniform(5, 2)).shape == (5, 2)


def test_the_rows_of_a_trajectory_lie_in_one_dimension():
    t = np.linspace(0, 6, 400)
    assert intrinsic_dimension(np.array([np.cos(t), 100 * np.sin(t), t])) < 1.2
    assert 2.5 < intrinsic_dimension(uniform(3, 1000).numpy()) <= 3


@pytest.mark.parametrize(
    ("model", "inputs", "options", "message"),
    [
        ("x^2", uniform(50, 2), {}, "needs a torch module or a function"),
        (law, None, {}, "needs sample inputs"),
        (law, torch.zeros(0, 2), {}, "inputs is empty"),
        (law, torch.ones(50, 2), {}, "only one distinct row"),
        (law, uniform(50, 2) * 1j, {}, "inputs are complex"),
        (law, uniform(50, 2) * np.nan, {}, "every row of the inputs"),
        (law, uniform(50, 2), {"names": "a"}, "2 different names"),
        (law, uniform(50, 2), {"max_tme": 1}, "no option 'max_tme'"),
        (law, uniform(50, 2), {"max_time": -1}, "max_time must be"),
        (law, lambda: None, {}, "must be a torch module"),
        (nn.Linear(2, 1), lambda: None, {}, "never called"),
        (nn.Linear(3, 1), uniform(50, 2), {}, r"failed on inputs of float32 of shape \(50, 2\)"),
        (nn.Embedding(9, 1), torch.arange(9), {}, "integer labels"),
        (nn.Linear(2, 2), uniform(50, 2), {"form": "f(x0)"}, "has 2 outputs"),
        (lambda x: law(x) * np.nan, uniform(50, 2), {}, "NaN or infinite on every row"),
        (lambda x: x.sum(), uniform(50, 2), {}, "for each row"),
        (lambda x: x.softmax(0), uniform(50, 2), {}, "mixes its rows"),
        (lambda x: nn.functional.dropout(x), uniform(50, 2), {}, "is random"),
        (nn.Linear(2, 1).state_dict(), uniform(50, 2), {}, "not an OrderedDict. Load a state dict"),
        (nn.Linear(2, 1), uniform(2, 50), {}, "may need transposing$"),
        (lambda t, y: y, (uniform(50), uniform(50, 2)), {"names": ["a", "b"]}, "not 'a', 'b'. Every argument counts"),
        (law, uniform(50, 2), {"loss": nn.MSELoss()}, "must hold your targets"),
        (law, uniform(50, 2), {"loss": torch.ones(())}, "not a Tensor"),
        (lambda x: None, uniform(50, 2), {}, "must return a tensor"),
        (lambda a, b: a, (uniform(50), uniform(40)), {}, "the same rows"),
        (law, uniform(50, 2), {"loss": "huber"}, "loss must be a function"),
        (law, uniform(50, 2), {"loss": lambda net: 1.0}, "without .item"),
        (law, uniform(50, 2), {"loss": lambda net: net(uniform(5, 2))}, "its mean or its sum"),
        (law, uniform(50, 2), {"loss": lambda net: net(uniform(5, 2)).sum().detach()}, "no gradient"),
        (law, uniform(50, 2), {"loss": lambda net: net(uniform(5, 2)).sum() / 0}, "must be finite"),
    ],
)
def test_bad_input_names_its_cause(model, inputs, options, message):
    with pytest.raises(symnet.SymnetError, match=message):
        symnet.distill(model, inputs, **options)


def test_targets_are_refused_with_the_remedy():
    with pytest.raises(symnet.SymnetError, match=r"no targets.*loss=lambda"):
        symnet.distill(law, uniform(50, 2), uniform(50, 1))


@pytest.mark.parametrize("offset", [3e4, 1e6])
def test_an_offset_makes_nothing_exact_or_constant(offset):
    model, x = with_smooth_error(0.03), uniform(300, 2)
    found = symnet.distill(lambda x: offset + model(x), x, max_evaluations=400, progress=False)
    assert found.status == "approximate" and ("Rounding to float32" in found.message) == (offset == 1e6)
    assert np.std(found.predict(x) - law(x)[:, 0].numpy()) < 0.1 * law(x).std()


def test_a_step_does_not_swamp_a_product_that_has_an_offset():
    x = uniform(50, 1).double()
    net = symnet.distill(lambda x: 300 * (0.002 * x).exp(), x, **QUICK).net
    before = net(x)
    before.sum().backward()
    torch.optim.Adam(net.parameters(), 1e-3).step()
    assert 0 < (net(x) - before).abs().max() < 0.05 * before.std()


def test_rounding_error_alone_leaves_a_model_exact_or_constant():
    x = uniform(100, 1)
    assert symnet.distill(lambda x: 300 + x, x, **QUICK).status == "exact"
    assert symnet.distill(lambda x: x.sin() ** 2 + x.cos() ** 2, x, **QUICK).status == "constant"


@pytest.mark.parametrize(("scale", "offset"), [(1e-6, 0), (5e6, 0), (2, 3000)])
def test_adam_trains_numbers_of_any_size(scale, offset, tmp_path):
    x = uniform(50, 1)
    net = symnet.distill(lambda x: offset + scale * x**2, x, **QUICK).net
    optimiser, wanted = torch.optim.Adam(net.parameters(), 0.003, betas=(0.5, 0.9)), offset + 1.02 * scale * x**2
    for _ in range(40):
        optimiser.zero_grad()
        ((net(x) - wanted) / scale).square().mean().backward()
        optimiser.step()
    assert (net(x) - wanted).abs().max() < 0.02 * wanted.std()
    assert float(net.to_sympy()[0].coeff(x0, 2)) == pytest.approx(1.02 * scale, rel=0.006)
    symnet.save(net, tmp_path / "net.symnet")
    assert torch.equal(symnet.load(tmp_path / "net.symnet")(x), net(x))


def test_the_law_of_a_poor_model_is_a_rival():
    t = uniform(300, 1, low=0, high=4)
    found = symnet.distill(lambda t: t**2 + 0.6 * torch.sin(2 * t**2 + t).tanh() ** 3 * t.sqrt(), t, **QUICK)
    assert x0**2 in [each.expr for each in (found, *found.rivals)] and "no short law" not in found.message
    assert "may be the law, if the model is" in repr(found) and "may be the law" in found._repr_html_()
    assert "R² for the model's outputs" in repr(found)


def test_a_softmax_gets_the_advice_to_distil_its_logits():
    model = with_smooth_error(0.03)
    found = symnet.distill(lambda x: torch.cat([model(x), x[:, :1]], 1).softmax(1), uniform(60, 2), max_evaluations=100)
    assert "logits" in found.message


class TestWithALoss:
    @pytest.mark.parametrize("ending", [None, KeyboardInterrupt, LookupError])
    def test_the_surrounding_model_is_evaluated_and_left_unchanged(self, ending):
        inner, x, calls = nn.Linear(1, 1), uniform(40, 1), iter(range(10_000))
        whole = nn.Sequential(inner, nn.BatchNorm1d(1), nn.Dropout())
        inner.weight.data.fill_(1.5), inner.bias.data.zero_()
        whole(x).sum().backward()
        before, gradients = copy.deepcopy(whole.state_dict()), [p.grad.clone() for p in whole.parameters()]
        measured = copy.deepcopy(whole).eval()[1](1.7 * x).detach()

        def loss():
            value = (whole(x) - measured).square().mean()
            whole[1].num_batches_tracked += 1
            whole.zero_grad(set_to_none=False)
            if next(calls) == 5 and ending:
                raise ending
            return value

        with pytest.raises(LookupError) if ending is LookupError else contextlib.nullcontext():
            found = symnet.distill(inner, loss=loss, max_evaluations=100, progress=False)
            assert ending or torch.allclose(found.net(x), 1.7 * x, rtol=1e-3)
        torch.testing.assert_close(whole.state_dict(), before, rtol=0, atol=0)
        torch.testing.assert_close([p.grad for p in whole.parameters()], gradients, rtol=0, atol=0)
        assert all(each.training for each in whole.modules()) and not nn.modules.module._global_forward_pre_hooks

    def test_a_training_step_is_refused_before_it_leaves_gradients(self):
        model, x = nn.Linear(2, 1), uniform(50, 2)
        with pytest.raises(symnet.SymnetError, match="loss calls backward"):
            symnet.distill(model, x, loss=lambda net: net(x).sum().backward())
        assert model.weight.grad is None

    @pytest.mark.parametrize("kind", ["sizes", "root", "closure"])
    def test_a_penalty_on_weights_changes_nothing(self, kind):
        model, x = nn.Linear(2, 1), uniform(100, 2)
        model.weight.data, model.bias.data = torch.tensor([[830.0, 42.0]]), torch.zeros(1)
        measured = 840 * x[:, :1] + 40 * x[:, 1:] + uniform(100, 1, low=-1, high=1).flip(0)

        def loss(net):
            weights = nn.utils.parameters_to_vector(net.parameters())
            penalty = {"sizes": weights.abs().sum(), "root": weights.square().sum().sqrt()}
            return ((net(x) - measured) / 500).square().mean() + 1e-2 * penalty.get(kind, 1e-5 * weights.square().sum())

        given = (lambda: loss(model)) if kind == "closure" else loss
        found = symnet.distill(model, x, loss=given, max_evaluations=200, progress=False)
        assert (found.net(x) - measured).square().mean() < 0.4 and found.complexity <= 7

    def test_numbers_are_tuned_to_the_measurements_and_not_to_the_model(self):
        x = uniform(200, 2)
        measured = 1.2 * x[:, :1] / (1 + 0.8 * x[:, 1:] ** 2)
        found = symnet.distill(
            with_smooth_error(0.01), x, loss=lambda net: (net(x) - measured).square().mean(), **QUICK
        )
        assert torch.allclose(found.net(x), measured, rtol=2e-3) and found.complexity == 11
        assert found.status == "approximate" and "The loss is" in found.message
        assert found.loss == pytest.approx((found.net(x) - with_smooth_error(0.01)(x)).square().mean().item(), rel=1e-3)

    def test_the_loss_decides_between_formulas(self):
        x = uniform(200, 2)
        measured = x[:, 0] + 0.05 * uniform(200, low=-1, high=1).flip(0)
        found = symnet.distill(
            lambda x: x[:, 0] + 0.1 * x[:, 1], x, loss=lambda net: (net(x) - measured).square().mean(), **QUICK
        )
        assert found.expr == x0

    def test_a_log_likelihood_may_be_negative(self):
        x = uniform(200, 2)
        measured = 1.3 * law(x) + 0.01 * uniform(200, 1, low=-1, high=1).flip(0)
        loss = lambda net: -torch.distributions.Normal(net(x), 0.006).log_prob(measured).mean()  # noqa: E731
        found = symnet.distill(with_smooth_error(0.01), x, loss=loss, **QUICK)
        assert loss(found.net) < -3 and found.complexity == 9

    def test_a_tuned_formula_keeps_its_form(self):
        x = uniform(200, 2)
        measured = 1.2 * x[:, :1] / (1 + 0.8 * x[:, 1:] ** 2)
        found = symnet.distill(law, x, form="x0*f(x1)", loss=lambda net: (net(x) - measured).square().mean(), **QUICK)
        assert torch.allclose(found.net(x), measured, rtol=2e-3)
        assert sp.simplify(found.expr - x0 * found.functions["f"](x1)) == 0

    def test_a_network_inside_a_compiled_formula(self, network):
        options = {"inputs": ["a", "b"], "parameters": {"k": 2.0}}
        hybrid, (a, b) = symnet.compile("k*f(a, 2*b)", functions={"f": network}, **options), uniform(2, 200) / 2 + 0.5
        b = b / 2 + 0.3
        measured = 2 * a / (1 + 4 * b**2)
        found = symnet.distill(network, loss=lambda: (hybrid(a, b) - measured).square().mean(), **QUICK)
        assert found.expr == x0 / (1 + x1**2) and hybrid.params["k"].grad is None
        assert torch.allclose(symnet.compile("k*f(a, 2*b)", functions={"f": found.net}, **options)(a, b), measured)

    def test_a_rate_law_inside_torchdiffeq(self):
        odeint = pytest.importorskip("torchdiffeq").odeint

        class Rate(nn.Module):
            def forward(self, y):
                return y[..., :1] * y[..., 1:] * (0.9 + 0.005 * torch.sin(5 * y[..., :1]))

        class System(nn.Module):
            def forward(self, t, y):
                return torch.cat([y[:1] - self.rate(y), self.rate(y) - y[1:]])

        def solved(rate):
            system.rate = rate
            return odeint(system, torch.tensor([1.0, 2.0]), torch.linspace(0, 5, 16), method="rk4")

        system, rate = System(), Rate()
        measured = solved(symnet.compile(["a*b"], [["a", "b"]]))
        found = symnet.distill(rate, loss=lambda net: (solved(net) - measured).square().mean(), **QUICK)
        assert found.expr == x0 * x1 and system.rate is rate

    def test_an_adjoint_solver_finds_the_formulas_parameters(self):
        odeint, times = pytest.importorskip("torchdiffeq").odeint_adjoint, torch.linspace(0, 1, 4)

        class Decay(nn.Module):
            def forward(self, t, y):
                return -0.6 * y

        def loss(net):
            return (odeint(net, torch.ones(1), times, method="rk4")[:, 0] - (-0.7 * times).exp()).square().mean()

        inputs = uniform(40).flip(0), uniform(40, 1)
        found = symnet.distill(Decay(), inputs, loss=loss, names=["t", "u"], max_evaluations=100, progress=False)
        assert float(found.expr / sp.Symbol("u")) == pytest.approx(-0.7, rel=1e-3)

    def test_an_interruption_of_tuning_returns_the_best_so_far(self):
        x, calls = uniform(100, 2), iter(range(100))

        def loss(net):
            if next(calls) == 8:
                raise KeyboardInterrupt
            return (net(x) - 1.3 * law(x)).square().mean()

        found = symnet.distill(law, x, loss=loss, **QUICK)
        assert found.stopped == "interrupted" and loss(found.net) < loss(law)


class TestFromWeights:
    @staticmethod
    def tuned(text, truth, noise):
        random = np.random.default_rng(0)
        data = dict(zip("abc", random.uniform(-2, 2, (3, 200)), strict=True))
        target = truth(**data) + noise * random.normal(size=200)
        return symnet.fit(symnet.compile(text, ["a", "b", "c"], trainable="units"), data, target).net, data

    def test_tuned_units_are_rounded_and_pruned_and_keep_their_call(self):
        net, data = self.tuned("a^3*b + c + a*c", lambda a, b, c: a**3 * b / 2, 0.05)
        found = symnet.distill(net, data)
        assert str(found.expr) == "0.5*a**3*b" and "rounded and pruned" in found.message
        assert found.net.inputs == net.inputs and found.net(c=0, b=3, a=-2).item() == -12

    def test_clean_training_keeps_a_small_term_and_an_odd_exponent(self):
        net, data = self.tuned("a^2 + b^2 + c", lambda a, b, c: 2 * abs(a) ** 1.37 + b**2 + 0.002 * c, 0)
        found = symnet.distill(net, np.column_stack(list(data.values())))
        assert found.status == "exact" and str(found.expr) == "b**2 + 0.002*c + 2*Abs(a)**1.37"

    def test_an_exact_formula_has_no_inexact_rival(self):
        found = symnet.distill(symnet.compile("0.5*m*v^2.03", trainable="units"), uniform(100, 2))
        assert found.status == "exact" and not found.rivals and "as well" not in found.message

    def test_a_function_that_the_search_lacks_stays(self):
        net, data = self.tuned(
            "besselj(0, a + b) + c", lambda a, b, c: torch.special.bessel_j0(torch.tensor(2 * a)).numpy() + c, 0.005
        )
        assert str(symnet.distill(net, tuple(data.values())).expr) == "c + besselj(0, 2.0*a)"

    @pytest.mark.parametrize(("gate", "wanted"), [("input", x0 * x1), ("constant", x0 - x1)])
    def test_a_gnalu_that_has_not_quite_saturated(self, gate, wanted):
        x, layer = uniform(200, 2), symnet.nn.GNALU(2, 1, gate, generator=torch.Generator().manual_seed(0))
        y, optimiser = sp.lambdify([x0, x1], wanted)(x[:, :1], x[:, 1:]), torch.optim.Adam(layer.parameters(), 0.5)
        for _ in range(400):
            optimiser.zero_grad()
            (layer(x) - y).square().mean().backward()
            optimiser.step()
        found = symnet.distill(layer, x, **QUICK)
        assert found.expr == wanted and found.status == "approximate" and found.net(x).shape == (200, 1)
