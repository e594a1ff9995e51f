import networkx as nx
import pytest
import sympy as sp
import torch

import symnet
from symnet.trained_ops.library import save_library, untrained_library
from tests.backends import assert_same, doubles, on_all_backends, using

x, y, z = sp.symbols("x y z")
F = "a + b/c*sqrt(d) - e + f^2"
POINT = [doubles(1, -30), doubles(-6, 0), doubles(4, -0.25), doubles(9, 70), doubles(2, 5), doubles(-7, 1e3)]
PHI = (1 + 5**0.5) / 2


def units_of(net):
    return {name: unit for name, unit in net.named_modules() if isinstance(unit, symnet.nn.GNAC | symnet.nn.GNALU)}


def kinds(net):
    return [kind for _, kind in net.dag.nodes(data="kind")]


def effective(state, unit):
    w_hat, m_hat = state[f"units.{unit}.W_hat"][0], state[f"units.{unit}.M_hat"][0]
    return (PHI ** (2 * w_hat) - 1) / (PHI ** (2 * w_hat) + 1) / (1 + PHI**-m_hat)


def test_every_unit_node_is_one_call_and_gnalus_see_magnitudes():
    net, calls = symnet.compile(F), []
    for name, unit in units_of(net).items():
        unit.register_forward_hook(lambda unit, args, result, name=name: calls.append((name, args)))
    net(*POINT)
    assert sorted(name[6:] for name, _ in calls) == ["add", "add", "div", "mul", "mul", "sqrt", "sub"]
    assert len(calls) == kinds(net).count("unit")
    assert all((arg >= 0).all() for name, args in calls if name[6:] in ("mul", "div") for arg in args)


def test_the_result_is_what_the_unit_returns():
    net = symnet.compile(x * y)
    net.units["mul"].register_forward_hook(lambda unit, args, result: result + 1)
    assert net(-2, 3).item() == -7


@on_all_backends
def test_other_weights_give_what_the_units_formulas_say(backend):
    net = symnet.compile(x * y - z)
    before = net.fuse("torch")
    state = net.state_dict()
    for unit in ("mul", "sub"):
        state[f"units.{unit}.W_hat"], state[f"units.{unit}.M_hat"] = doubles([1.5, -0.7]), doubles([2.0, 0.3])
    net.load_state_dict(state)
    (p, q), (u, v) = effective(state, "mul"), effective(state, "sub")
    point = doubles(-2, 5), doubles(3, 0.5), doubles(1, -4)
    expected = u * doubles(-1, 1) * point[0].abs() ** p * point[1] ** q + v * point[2]
    assert_same(using(backend, net)(*point), expected)
    assert_same(before(*point), [-7, 6.5])
    before.load_state_dict(state)
    assert_same(before(*point), expected)


@on_all_backends
def test_a_folder_of_untrained_units_is_used_as_it_is(backend, tmp_path):
    save_library(untrained_library(0), tmp_path)
    net = symnet.compile(F, ops=tmp_path)
    assert (net(*POINT) - symnet.compile(F)(*POINT)).abs().min() > 1
    point = [column[:1] for column in POINT]
    assert_same(using(backend, net)(*point), net(*point), rtol=1e-13)
    assert_same(net.unfreeze()(*point), net.freeze()(*point), rtol=1e-13)


@pytest.mark.parametrize("ops", ["paper", "paper-e"])
def test_the_papers_units_fuse_to_the_same_function(ops):
    net = symnet.compile([F, "d^(3/2) - 3*b^3", "sqrt(b)"], ops=ops)
    assert_same(net.fuse("torch")(*POINT), net(*POINT), rtol=1e-9)
    assert net(*POINT)[0, 2].isnan()


def test_unfrozen_units_take_gradients_and_agree_with_frozen_ones():
    net = symnet.compile(F)
    frozen = net(*POINT)
    assert not list(net.parameters())
    result = net.unfreeze()(*POINT)
    assert_same(result, frozen, rtol=1e-12)
    result.sum().backward()
    raw = {name: weight for name, weight in net.named_parameters() if name.endswith("_hat")}
    assert len(raw) == 10
    assert all(weight.grad.isfinite().all() and weight.grad.abs().max() > 0 for weight in raw.values())
    with torch.no_grad():
        net.units["add"].M_hat.zero_()
    changed = net(*POINT).detach()
    assert not torch.allclose(changed, frozen)
    assert_same(net.freeze()(*POINT), changed, rtol=1e-12)
    assert not list(net.parameters())


def test_an_untaken_branch_puts_no_nan_into_unfrozen_weights():
    net = symnet.compile(sp.Piecewise((sp.log(x - 3) * y + x, x > 3), (x * y, True))).unfreeze()
    net(doubles(-1, 5), doubles(2, 2)).sum().backward()
    assert all(weight.grad.isfinite().all() for weight in net.parameters())


def test_the_dag():
    dag = symnet.compile(z * sp.sin(x * x) / 2 - y, parameters={z: 1}).dag
    assert isinstance(dag, nx.MultiDiGraph) and nx.is_directed_acyclic_graph(dag) and nx.is_frozen(dag)
    assert {kind for _, kind in dag.nodes(data="kind")} == {"input", "parameter", "constant", "unit", "sign", "torch"}
    for node in dag:
        assert sorted(p for *_, p in dag.in_edges(node, data="position")) == list(range(dag.in_degree(node)))
    assert [node for node in dag if not dag.out_degree(node)] == list(dag.graph["outputs"])


def test_signs_are_carried_through_a_run_of_products():
    ops = [op for _, op in symnet.compile("a*b/c*d/e").dag.nodes(data="op")]
    assert (ops.count("sign_of"), ops.count("apply_sign")) == (5, 1)


def test_signs_are_dropped_by_structure_and_never_by_assumptions():
    assert "sign" not in kinds(symnet.compile(3 * sp.exp(x) * sp.sqrt(y) / (1 + sp.Abs(z))))
    p, q = sp.symbols("p q", positive=True)
    assert symnet.compile(p * q)(-2, 3).item() == -6


def test_what_unfrozen_units_learn_survives_freezing_fusing_and_a_state_dict():
    text, point = "2*x*3 + exp(x) - 1 + x*y*z + x*z", (1.0, 2.0, 3.0)
    net = symnet.compile(text).unfreeze()
    with torch.no_grad():
        for weight in net.parameters():
            weight.mul_(0.05)
    learned, fresh = net(*point).item(), symnet.compile(text)
    assert abs(learned - fresh(*point).item()) > 1
    fresh.load_state_dict(net.state_dict())
    for other in (net.fuse("torch"), fresh, net.freeze()):
        assert other(*point).item() == pytest.approx(learned, rel=1e-12)


def test_no_identity_hides_a_unit_from_training():
    net = symnet.compile("exp(x) - 1").unfreeze()
    assert [name for name, _ in net.named_parameters()] == ["units.sub.W_hat", "units.sub.M_hat"]
    assert net.fuse("torch")(1e-20).item() == net.freeze()(1e-20).item() == 1e-20
