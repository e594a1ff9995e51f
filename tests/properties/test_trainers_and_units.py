"""The search's trainers never call a unit. They must compute what the units compute for the same formula."""

import ctypes
import functools
import random
from array import array
from dataclasses import replace

import numpy as np
import pytest
import sympy as sp
import torch

import symnet
from symnet.compiler.targets.c.cache import load
from symnet.regression import native_trainer
from symnet.regression.expression import to_expression
from symnet.regression.model import DEFAULT_FUNCTIONS, FREE, Evaluation, Factor, Node, Term, nodes
from symnet.regression.table import Table
from symnet.regression.trainer import NetworkFit

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
SYMBOLS = sp.symbols("a b c", real=True)
ROWS = 16
# Positive, of both signs, and negative. With this target and unit, a residual is the formula's value.
COLUMNS = np.random.default_rng(0).uniform([0.5, -2, -2], [2, 2, -0.5], (ROWS, 3)).T.copy()
TABLE = replace(Table.of(COLUMNS, np.zeros(ROWS)), unit=1.0)

PROBE = """
int probe(const Table *table, const double *in, double *values, double *jacobian) {
    static V memory[1 << 14];
    static double workspace[LM_WORKSPACE(MOST_PARAMETERS, 64)];
    Trainer trainer = {.table = table, .vectors = table->rows * sizeof(double) / BYTES}, *t = &trainer;
    t->residuals = values, t->workspace = workspace;
    if (load(t, in, 0, 0, memory) < 0) return 0;
    descend(t, 0, 0, 1), forward(t, values, 1), jacobian_at(t, 0, jacobian);
    return t->size;
}
"""


@functools.cache
def probe():
    signature = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 4)
    return signature(("probe", load(native_trainer._source() + PROBE)))


def in_c(net):
    numbers, trainer = [], native_trainer.NativeTrainer(TABLE)
    native_trainer._encode(net, native_trainer._CODES, len(COLUMNS), numbers)
    packed, values, jacobian = array("d", numbers), np.empty(ROWS), np.empty((64, ROWS))
    count = probe()(ctypes.addressof(trainer._table), packed.buffer_info()[0], values.ctypes.data, jacobian.ctypes.data)
    return values, jacobian[:count]


def in_numpy(net):
    class Recording(NetworkFit):
        def mixed(self, derivatives):
            self.jacobian = derivatives.T.copy()
            return derivatives

    fit = Recording(net, TABLE)
    fit.descend(0, 1)
    return Evaluation(net, TABLE).value, fit.jacobian


def random_node(rng, function, inner):
    """Two terms of powers of columns, the first of which also has a power of the `inner` node."""
    terms = []
    for extra in ([inner] if inner else [], []):
        bases = [*sorted(rng.sample(range(3), 2)), *extra]
        factors = [Factor(base, rng.uniform(0.3, 0.9) * rng.choice((1, 1, -1)), rng.random() < 0.5) for base in bases]
        if getattr(bases[-1], "function", "") == "exp":
            # SymPy would move this exponent into the exponential.
            factors[-1] = Factor(inner)
        terms.append(Term(rng.uniform(0.05, 0.4) * rng.choice((1, -1)), tuple(factors)))
    return Node(function, tuple(terms))


def random_network(function, seed):
    rng = random.Random(f"{function} {seed}")
    while True:
        net = random_node(rng, "sum", random_node(rng, function, random_node(rng, "sum", None)))
        if np.isfinite(Evaluation(net, TABLE).value).all():
            return net


def freed(node, *, weights):
    """With either the weights or the exponents trained, so that each derivative is by one number alone."""

    def factor(old):
        base = freed(old.base, weights=weights) if isinstance(old.base, Node) else old.base
        return old._replace(base=base, free=not weights and old.power != 1)

    terms = (Term(term.weight, tuple(map(factor, term.factors)), FREE * weights) for term in node.terms)
    return Node(node.function, tuple(terms))


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("function", ["sum", "abs", *DEFAULT_FUNCTIONS])
def test_values_and_the_derivative_by_each_weight_agree(function, seed):
    net = random_network(function, seed)
    module = symnet.compile(to_expression(net, SYMBOLS, TABLE.column_signs, exact=False), SYMBOLS, trainable="units")
    values, units = module(*torch.from_numpy(COLUMNS)), list(module.tuned.values())
    by_row = [torch.autograd.grad(value, [unit.residual for unit in units], retain_graph=True) for value in values]
    by_unit = [torch.stack(rows).T for rows in zip(*by_row, strict=True)]
    # The trainers move a term's weight by a ratio, and an exponent by a difference.
    sums = [rows * unit.start[:, None] for unit, rows in zip(units, by_unit, strict=True) if not unit.multiplicative]
    products = [rows for unit, rows in zip(units, by_unit, strict=True) if unit.multiplicative]
    terms = [term for node in nodes(net) for term in node.terms]
    counts = {True: len(terms), False: sum(factor.power != 1 for term in terms for factor in term.factors)}
    for trainer in (in_c, in_numpy):
        for weights, expected in ((True, torch.cat(sums).numpy()), (False, torch.cat(products).numpy())):
            found, jacobian = trainer(freed(net, weights=weights))
            np.testing.assert_allclose(found, values.detach(), rtol=1e-10)
            assert len(jacobian) == counts[weights]
            # The module orders its weights in its own way, so each derivative is looked for among all of its.
            for derivative in jacobian:
                assert abs(expected - derivative).max(1).min() < 1e-9 * abs(derivative).max()
