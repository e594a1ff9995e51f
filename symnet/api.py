"""`symnet.compile`."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import sympy
import torch

from symnet.compiler.compiled import Compiled, Source
from symnet.compiler.frontend.naming import head
from symnet.compiler.frontend.reading import read_formula
from symnet.compiler.lower.passes.constant_folding import holds_non_real_constant
from symnet.compiler.lower.pipeline import Settings
from symnet.compiler.runtime.arguments import as_tensor, check_trailing_axes
from symnet.compiler.runtime.containers import Functions, Parameters
from symnet.compiler.runtime.garbage_collection import collector_paused
from symnet.errors import SymnetTypeError, SymnetValueError
from symnet.module import Net
from symnet.trained_ops.library import load_library

_TRAINABLE = ("floats", "units")
_SYMBOLIC = (sympy.Lambda, sympy.FunctionClass)


def compile(
    expr: Any,
    inputs: Any = None,
    *,
    parameters: Mapping[Any, Any] | None = None,
    trainable: str | Iterable[str] = (),
    domain: str | None = None,
    ops: str | os.PathLike[str] = "exact",
    functions: Mapping[Any, Any] | None = None,
    rewrite: bool = True,
) -> Net:
    """Turn a formula into a differentiable module whose arithmetic is done by pretrained units.

    Args:
        expr: A SymPy expression or Matrix, a number, a string, or a list, tuple or dict of them.
        inputs: The order of the positional arguments: symbols, names, or leaves such as `q(t)`. A nested list is
            one tensor whose last axis holds its members. By default, the free symbols in natural name order.
        parameters: Starting values by symbol or name. These become `net.params`.
        trainable: `"floats"` makes parameters of the formula's Floats, `"units"` gives each sum and product
            weights of its own, and a tuple does both.
        domain: `"real"` or `"complex"`. By default, complex if the formula holds a constant that is not real.
        ops: The operator library: `"exact"`, `"paper"`, `"paper-e"`, or a folder.
        functions: A callable, Module or Lambda by SymPy function or name. A tuple of functions as the key stands
            for one call from `(*batch, n_args)` to `(*batch, n_functions)`.
        rewrite: False computes the formula in the form given, with no identities or regrouping.

    >>> import symnet
    >>> net = symnet.compile("a + b/c*sqrt(d) - e + f^2")
    >>> net(a=1, b=-6, c=4, d=9, e=2, f=-7).item()
    43.5
    """
    trained = list(trainable) if isinstance(trainable, Iterable) and not isinstance(trainable, str) else [trainable]
    if unknown := [kind for kind in trained if not (isinstance(kind, str) and kind in _TRAINABLE)]:
        raise SymnetValueError(
            f'trainable must be "floats", "units" or a tuple of both, not {head(unknown[0])}. '
            "To train a symbol, give it a starting value in parameters"
        )
    if domain not in (None, "real", "complex"):
        raise SymnetValueError(f'domain must be "real" or "complex", not {head(domain)}')
    if not isinstance(parameters, Mapping | None):
        raise SymnetTypeError(
            f"parameters must be a dict of starting values, such as {{'k': 1.0}}, not a {type(parameters).__name__}"
        )
    parameters = parameters or {}
    library = load_library(ops)

    # Parameters made in inference mode could never be trained.
    with torch.inference_mode(False), collector_paused():
        values = [_starting_value(key, value) for key, value in parameters.items()]
        complex_parameters = frozenset(slot for slot, value in enumerate(values) if value.is_complex())
        if complex_parameters and domain == "real":
            raise SymnetValueError(
                'a parameter has a complex value, which the real domain cannot. Use domain="complex"'
            )
        is_complex = domain == "complex" or bool(complex_parameters)
        formula, promoted, callables = read_formula(
            expr, inputs, parameters, functions, promote_floats="floats" in trained, is_complex=is_complex
        )
        values += [torch.tensor(value, dtype=torch.float64) for value in promoted]
        for slot, value in zip(formula.parameters, values, strict=True):
            check_trailing_axes(slot, value.shape)
        is_complex = is_complex or (domain is None and holds_non_real_constant(formula.graph))
        settings = Settings(is_complex, complex_parameters, bool(rewrite), "units" in trained)
        source = Source(_snapshot(expr), {key: f for key, f in (functions or {}).items() if isinstance(f, _SYMBOLIC)})
        compiled = Compiled.from_formula(formula, settings, library, exact=library.exact, source=source)
        return Net(compiled, library, Parameters.of(formula, values), Functions.of(formula, callables))


def _snapshot(expr: Any) -> Any:
    """`expr`, safe from later changes to its containers."""
    if isinstance(expr, dict):
        return {key: _snapshot(part) for key, part in expr.items()}
    if type(expr) in (list, tuple):
        return type(expr)(map(_snapshot, expr))
    if isinstance(expr, sympy.MutableMatrix | sympy.MutableSparseMatrix):
        return sympy.ImmutableMatrix(expr)
    return expr.as_immutable() if isinstance(expr, sympy.MutableDenseNDimArray) else expr


def _starting_value(key: Any, value: Any) -> torch.Tensor:
    tensor, _ = as_tensor(value, head(key))
    return tensor.detach().to(torch.complex128 if tensor.is_complex() else torch.float64, copy=True)
