import networkx as nx
import pytest
import sympy as sp
import torch
from hypothesis import given, settings

import symnet
from tests import strategies
from tests.backends import assert_same, doubles

x, y, k, t = sp.symbols("x y k t")
i, K, M = sp.Symbol("i", integer=True), sp.IndexedBase("K"), sp.MatrixSymbol("M", 3, 3)
u, q = sp.Function("u"), sp.Function("q")


def relabelled(dag):
    """Other ids, and the nodes in reverse order."""
    copy = nx.MultiDiGraph(**dag.graph)
    copy.add_nodes_from(reversed(list(dag.nodes(data=True))))
    copy.add_edges_from(reversed(list(dag.edges(data=True))))
    return nx.relabel_nodes(copy, {node: f"n{-node}" for node in copy})


def only(dag, op):
    (node,) = (node for node, own in dag.nodes(data="op") if own == op)
    return node


def value_and_gradients(net, columns):
    columns = [column.clone().requires_grad_() for column in columns]
    result = net(*columns)
    wanted = [*columns, *net.parameters()]
    total = torch.real(result).sum()
    return result, torch.autograd.grad(total, wanted, materialize_grads=True) if total.requires_grad else ()


def assert_round_trip(expr, columns, inputs=None, **options):
    direct = symnet.compile(expr, inputs, **options)
    through = symnet.compile(relabelled(symnet.to_dag(expr, inputs, **options)))
    assert (through.inputs, through.domain) == (direct.inputs, direct.domain)
    assert list(through.state_dict()) == list(direct.state_dict())
    found, wanted = (value_and_gradients(net, columns) for net in (through, direct))
    torch.testing.assert_close(found, wanted, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("grammar", [strategies.REAL, strategies.BRANCHING, strategies.CANCELLING])
def test_random_formulas_come_back_bit_for_bit(grammar):
    @settings(max_examples=settings().max_examples // 3)
    @given(strategies.formulas(grammar), strategies.points(float, float, float))
    def check(expr, rows):
        assert_round_trip(expr, doubles(*rows).unbind(-1), grammar.symbols, domain="real")

    check()


def test_the_quartic_formula_comes_back():
    roots = list(symnet.formulas.quartic(*sp.symbols("a:e")))
    assert_round_trip(roots, doubles([1, 2], [-3, 1], [2, 5], [7, -1], [-4, 3]).unbind(), domain="complex")


PAIR, MATRIX = doubles(0.5, 2), doubles([2, 1, 0], [1, 3, 1], [0, 5, 4])


@pytest.mark.parametrize(
    ("expr", "columns", "inputs", "options"),
    [
        (k * x / y + sp.pi, [PAIR, PAIR + 1], [y, x], {"parameters": {k: 1.5}, "rewrite": False}),
        (2.5 * x**1.5 - y, [PAIR, PAIR], None, {"trainable": ("floats", "units")}),
        (sp.Derivative(x**2 + y, x), [PAIR, PAIR], None, {}),
        (sp.Lambda((y, x), x / y), [PAIR, PAIR + 1], None, {}),
        ([x * y, x, x], [PAIR], [[x, y]], {"ops": "paper"}),
        (K[i] * x + K[0], [doubles(1, 0), PAIR], None, {"parameters": {K: [3.0, 4.0]}}),
        (sp.Inverse(M) * sp.Determinant(M), [MATRIX], None, {}),
        (sp.Derivative(u(x, y), x) + u(y, x), [PAIR, PAIR + 1], None, {"functions": {u: torch.atan2}}),
        (sp.sin(q(t)) * q(t).diff(t), [PAIR, PAIR], [q(t), q(t).diff(t)], {}),
        (sp.exp(sp.I * x), [PAIR], None, {}),
        (sp.Integer(3), [], None, {}),
    ],
)
def test_options_travel_in_the_graph(expr, columns, inputs, options):
    assert_round_trip(expr, columns, inputs, **options)


def test_a_dict_keeps_its_keys_and_compile_overrides_options():
    dag = symnet.to_dag({"a": k * x, "b": [y, 2]}, parameters={k: 2})
    result = symnet.compile(dag, [y], parameters={"k": 3, "x": 5})(7)
    assert (result["a"].item(), result["b"].tolist()) == (15, [7, 2])


@pytest.mark.parametrize(("op", "function"), [("cos", sp.cos), ("sqrt", sp.sqrt), ("Abs", sp.Abs), ("ln", sp.log)])
def test_changing_a_function(op, function):
    dag = symnet.to_dag(y * sp.sin(x))
    dag.nodes[only(dag, "sin")]["op"] = op
    assert symnet.compile(dag).to_sympy() == y * function(x)


def test_cutting_out_and_cutting_off():
    dag = symnet.to_dag([k * sp.sin(x / y), t], parameters={k: 2})
    sine = only(dag, "sin")
    part = symnet.compile(dag.subgraph(nx.ancestors(dag, sine) | {sine}))
    assert (part.to_sympy(), part.inputs, list(part.params)) == (sp.sin(x / y), (x, y), [])
    dag.remove_edges_from(list(dag.in_edges(sine)))
    dag.nodes[sine].update(op="constant", value=sp.Rational(1, 4))
    assert symnet.compile(dag)(t=3, x=0, y=0).tolist() == [0.5, 3]


def test_splicing_one_formula_into_another_and_adding_on_top():
    dag = nx.union(symnet.to_dag(sp.sin(x)), symnet.to_dag(t - y), rename=("outer", "inner"))
    sine = only(dag, "sin")
    dag.remove_nodes_from(list(dag.predecessors(sine)))
    dag.add_edge(only(dag, "sum"), sine, position=0)
    assert symnet.compile(dag).to_sympy() == sp.sin(t - y)
    dag.add_node("top", op="exp")
    dag.add_edge(sine, "top", position=0)
    assert symnet.compile(dag).to_sympy() == sp.exp(sp.sin(t - y))


def test_a_graph_made_by_hand_and_a_deep_one():
    dag = nx.DiGraph()
    dag.add_node(0, op="input", symbol="x")
    for node in range(1, 3001):
        dag.add_node(node, op="sum", signs=(-1,))
        dag.add_edge(node - 1, node, position=0)
    assert_same(symnet.compile(dag)(x=2), 2)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda dag: dag.add_edge("sum", "sin", position=1), r"node '(sin|sum)'.*cycle"),
        (lambda dag: dag.remove_edges_from(list(dag.in_edges("sin"))), "node 'sin'.*missing its operand at position 0"),
        (lambda dag: dag.remove_node("sin"), "node 'sum'.*missing its operand"),
        (lambda dag: dag.remove_node("constant"), "node 'sum'.*missing its operand"),
        (lambda dag: dag.add_edge("constant", "sin", position=0), "node 'sin'.*two operands at position 0"),
        (lambda dag: dag.add_edge("constant", "sin", position=1), "node 'sin'.*takes 1"),
        (lambda dag: dag.add_edge("constant", "sin"), "node 'sin'.*position=None"),
        (lambda dag: dag.nodes["sin"].update(op="sine"), "node 'sin'.*unknown.*'sin"),
        (lambda dag: dag.nodes["sin"].update(op="unit"), "node 'sin'.*unknown"),
        (lambda dag: dag.nodes["sin"].clear(), "node 'sin'.*unknown"),
        (lambda dag: dag.nodes["sin"].update(op="det"), "node 'sin'.*attribute"),
        (lambda dag: dag.nodes["constant"].update(value="__import__('os')"), "node 'constant'.*number"),
        (lambda dag: dag.nodes["sum"].update(signs=(2, 1)), "node 'sum'.*signs"),
        (lambda dag: dag.nodes["input"].update(op="parameter"), "node 'input'.*starting value"),
    ],
)
def test_a_bad_edit_names_the_node(edit, message):
    dag = symnet.to_dag(sp.sin(x) + 2)
    dag = nx.relabel_nodes(dag, dict(dag.nodes(data="op")))
    edit(dag)
    with pytest.raises(symnet.SymnetError, match=message):
        symnet.compile(dag)


def test_the_graph_of_units_is_refused():
    with pytest.raises(symnet.SymnetError, match="to_dag"):
        symnet.compile(symnet.compile(x + y).dag)
