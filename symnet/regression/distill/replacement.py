"""The module that takes a model's place: a formula with trainable numbers, compiled for the model's call."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import sympy
import torch
from sympy.core.function import Application

from symnet.api import compile
from symnet.module import Net

# Their arguments get no gradient, or only one that the factor in front gets too.
_LEFT_ALONE = (sympy.sign, sympy.floor, sympy.ceiling, sympy.Heaviside)
# A constant term or a mean is an offset if it is this many times the output's spread.
_OFFSET = 10


class Parametrised:
    """Formulas with a parameter for each coefficient and each fitted exponent.

    A coefficient of ±1 gets one too, so that `x/(1 + y**2)` can train on as `c0*x/(1 + c1*y**2)`. One term of each
    bracket does not, since the factor in front sets the bracket's scale. `values` has what was written in each place.
    """

    def __init__(self, exprs: Sequence[sympy.Expr], inputs: Sequence[sympy.Symbol]) -> None:
        taken = {symbol.name for symbol in inputs}
        self._symbols = (sympy.Symbol(name, real=True) for k in itertools.count() if (name := f"c{k}") not in taken)
        self.values: dict[sympy.Symbol, sympy.Expr] = {}
        self.templates = [self._sum(expr) for expr in exprs]

    def _parameter(self, value: sympy.Expr) -> sympy.Symbol:
        self.values[symbol := next(self._symbols)] = value
        return symbol

    def _sum(self, expr: sympy.Expr, *, is_bracket: bool = False) -> sympy.Expr:
        terms = []
        for term in sorted(sympy.Add.make_args(expr), key=sympy.default_sort_key):
            numbers, factors = sympy.sift(sympy.Mul.make_args(term), lambda part: bool(part.is_number), binary=True)
            weight = sympy.Mul(*numbers)
            if is_bracket and weight in (1, -1):
                is_bracket = False
            else:
                weight = self._parameter(weight)
            terms.append(sympy.Mul(weight, *map(self._factor, factors)))
        return sympy.Add(*terms)

    def _factor(self, expr: Any) -> Any:
        if expr.is_Float:
            return self._parameter(expr)
        if expr.is_Atom or not expr.free_symbols or isinstance(expr, _LEFT_ALONE):
            return expr
        if expr.is_Add or expr.is_Mul:
            return self._sum(expr, is_bracket=True)
        if expr.is_Pow:
            # A base such as 1.0000003 stands for a rate, of which a parameter would keep too few digits.
            base = self._factor(expr.base) if expr.base.free_symbols else expr.base
            return base ** (self._sum(expr.exp) if expr.exp.free_symbols else self._factor(expr.exp))
        if isinstance(expr, sympy.Piecewise):
            return sympy.Piecewise(*((self._factor(value), condition) for value, condition in expr.args))
        if not isinstance(expr, Application) or not all(isinstance(arg, sympy.Expr) for arg in expr.args):
            return expr
        inner = self._factor if isinstance(expr, sympy.Abs) else self._sum
        return expr.func(*(inner(arg) if arg.free_symbols else self._factor(arg) for arg in expr.args))


class Outputs(NamedTuple):
    """How a model returns its values: the shape of each tensor after the batch axes, and what holds the tensors."""

    shapes: tuple[tuple[int, ...], ...]
    container: type | None = None
    keys: tuple[Any, ...] = ()

    def arranged(self, exprs: Iterator[sympy.Expr]) -> Any:
        """The formulas as `compile` takes them. It would stack a tuple's entries, so any container becomes a dict."""
        parts = [np.fromiter(exprs, object, np.prod(shape, dtype=int)).reshape(shape).tolist() for shape in self.shapes]
        return dict(zip(self.keys or range(len(parts)), parts, strict=True)) if self.container else parts[0]


class _TupleNet(Net):
    def forward(self, /, *inputs: Any, **named: Any) -> Any:
        return tuple(super().forward(*inputs, **named).values())


class Signature(NamedTuple):
    """A model's call. `inputs` are as for `compile`, and `leaves` gives the entry that each symbol stands for.

    `moments` has the mean and the standard deviation of each output.
    """

    inputs: tuple[Any, ...]
    leaves: dict[sympy.Symbol, sympy.Expr]
    outputs: Outputs
    dtype: torch.dtype
    device: torch.device
    moments: tuple[tuple[float, float], ...] = ()

    def compiled(self, formulas: Parametrised, numbers: Mapping[Any, Any], values: Mapping[Any, Any]) -> Net:
        """`numbers` writes each number of the formulas in terms of the parameters, which start at `values`."""
        exprs = self.outputs.arranged(template.xreplace({**numbers, **self.leaves}) for template in formulas.templates)
        net = compile(exprs, self.inputs, parameters={symbol: float(value) for symbol, value in values.items()})
        if self.outputs.container is tuple:
            net = _TupleNet(net.compiled, net.units, net.params, net.functions)
        # Half precision would round the formula's numbers to three digits, and float32 may not hold them at all.
        fits = all(not value or 1e-30 < abs(value) < 1e30 for value in formulas.values.values())
        return net.to(self.device, torch.promote_types(self.dtype, torch.float32 if fits else torch.float64))

    def of_one_output(self, output: int) -> "Signature":
        """The same arguments, and one value for each row."""
        return self._replace(outputs=Outputs(((),)), moments=(self.moments[output],))

    def __call__(self, *exprs: sympy.Expr) -> Net:
        """The module for a formula of each output.

        An optimiser's steps suit parameters of about 1, so each number is one of those times a fixed power of ten.
        """
        formulas = Parametrised(exprs, list(self.leaves))
        scales = {symbol: _power_of_ten(float(value)) for symbol, value in formulas.values.items()}
        numbers = {symbol: scale * symbol for symbol, scale in scales.items()}
        values = {symbol: float(formulas.values[symbol] / scale) for symbol, scale in scales.items()}
        for template, (mean, spread) in zip(formulas.templates, self.moments, strict=True):
            # A step in proportion to an offset would swamp the rest. In a lone product, the factor in front sets it.
            for symbol in scales.keys() & set(template.args if template.is_Add or template.is_Mul else ()):
                value = float(formulas.values[symbol])
                if abs(offset := value if template.is_Add else mean) > _OFFSET * spread > 0:
                    numbers[symbol], values[symbol] = value + _power_of_ten(value * spread / offset) * symbol, 0.0
        return self.compiled(formulas, numbers, values)


def _power_of_ten(number: float) -> sympy.Expr:
    """The one that is nearest in size."""
    exponent = round(math.log10(abs(number))) if number else 0
    return sympy.Float(f"1e{exponent}") if exponent else sympy.S.One
