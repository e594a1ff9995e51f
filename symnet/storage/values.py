"""Numbers, names and SymPy leaves as JSON data. Reading builds only what is listed here, and evaluates nothing."""

import base64
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import sympy
from sympy.core.function import AppliedUndef
from sympy.matrices.expressions.matexpr import MatrixElement
from sympy.tensor.array.expressions import ArrayElement, ArraySymbol

from symnet.compiler.frontend.naming import head, is_variable, name_of
from symnet.compiler.ir.limits import check_digits
from symnet.compiler.operators import OPERATORS
from symnet.errors import UnsupportedError
from symnet.trained_ops.descriptions import require

_NAMED_NUMBERS = {
    str(number): number
    for number in (
        *(sympy.pi, sympy.E, sympy.I, sympy.EulerGamma, sympy.Catalan, sympy.GoldenRatio, sympy.TribonacciConstant),
        *(sympy.oo, -sympy.oo, sympy.zoo, sympy.nan),
    )
}
_UNEVALUATED = {
    cls.__name__: cls
    for cls in (sympy.Add, sympy.Mul, sympy.Pow, sympy.Derivative, *(operator.sympy for operator in OPERATORS.values()))
    if isinstance(cls, type)
}
_PLAIN = {
    cls.__name__: cls for cls in (sympy.Tuple, sympy.Indexed, sympy.Idx, MatrixElement, ArraySymbol, ArrayElement)
}


def _assumptions(leaf: Any) -> dict[str, bool]:
    # As they were given, not with all that follows from them, so that the symbol prints as it did.
    given = getattr(leaf, "_assumptions_orig", None) or leaf.assumptions0
    return {fact: bool(holds) for fact, holds in given.items() if holds is not None}


def encode(value: Any) -> Any:
    """JSON's own scalars stand for themselves, a list for a tuple, and `{kind: [...]}` for the rest."""
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, tuple):
        return [encode(item) for item in value]
    if isinstance(value, int):
        return value if abs(value) < 2**53 else {"int": [hex(value)]}
    if isinstance(value, bytes):
        return {"bytes": [base64.b64encode(value).decode()]}
    if isinstance(value, Fraction):
        return {"fraction": [encode(value.numerator), encode(value.denominator)]}
    if isinstance(value, float):
        return {"float": [value.hex()]}
    if isinstance(value, sympy.Rational):
        return {"Rational": [encode(value.p), encode(value.q)]}
    if isinstance(value, sympy.Float):
        sign, mantissa, exponent, _ = value._mpf_
        return {"Float": [encode(int(-mantissa if sign else mantissa)), encode(int(exponent)), value._prec]}
    if isinstance(value, sympy.Dummy):
        return {"Dummy": [value.name, encode(value.dummy_index), _assumptions(value)]}
    if isinstance(value, sympy.Symbol):
        return {"Symbol": [value.name, _assumptions(value)]}
    if is_variable(value) and not isinstance(value, sympy.Idx):
        # A coordinate or a random variable comes back as a plain symbol, without its frame or distribution.
        return {"Symbol": [name_of(value), {"real": True} if value.is_real else {}]}
    if isinstance(value, sympy.MatrixSymbol):
        return {"MatrixSymbol": [value.name, *map(encode, value.shape)]}
    if isinstance(value, sympy.IndexedBase):
        return {"IndexedBase": [encode(value.label), encode(value.shape), _assumptions(value)]}
    if isinstance(value, AppliedUndef):
        return {"Function": [value.name, dict(value.func._kwargs), encode(value.args)]}
    if isinstance(value, sympy.Atom) and str(value) in _NAMED_NUMBERS and _NAMED_NUMBERS[str(value)] is value:
        return {"named": [str(value)]}
    name = type(value).__name__
    if type(value) in (_UNEVALUATED.get(name), _PLAIN.get(name)):
        return {"call": [name, encode(value.args)]}
    raise UnsupportedError(f"{head(value)} cannot be saved as an input or a key. Use a symbol or a string in its place")


def _whole(data: Any) -> int:
    value = decode(data)
    require(type(value) is int, "a whole number is not one")
    return int(value)


def _name(data: Any) -> str:
    require(isinstance(data, str), "a name is not text")
    return str(data)


def _facts(data: Any) -> dict[str, bool]:
    require(all(isinstance(holds, bool) for holds in data.values()), "an assumption is neither true nor false")
    return dict(data)


def _expressions(data: Any) -> tuple[sympy.Basic, ...]:
    args = tuple(map(decode, data))
    # SymPy's constructors would evaluate a string.
    require(all(isinstance(arg, sympy.Basic) for arg in args), "a SymPy argument is not an expression")
    return args


def _big_int(digits: str) -> int:
    value = int(digits, 16)
    check_digits(value)
    return value


def _float(mantissa: Any, exponent: Any, precision: Any) -> sympy.Float:
    digits = _whole(mantissa)
    require(0 < _whole(precision) < 2**20, "a Float's precision is out of range")
    return sympy.Float((int(digits < 0), abs(digits), _whole(exponent), digits.bit_length()), precision=precision)


def _call(name: str, args: Any) -> sympy.Basic:
    return (
        _PLAIN[name](*_expressions(args)) if name in _PLAIN else _UNEVALUATED[name](*_expressions(args), evaluate=False)
    )


def _indexed_base(label: Any, shape: Any, facts: Any) -> sympy.Basic:
    return sympy.IndexedBase(*_expressions([label] if shape is None else [label, shape]), **_facts(facts))


_DECODERS: dict[str, Callable[..., Any]] = {
    "int": _big_int,
    "bytes": base64.b64decode,
    "fraction": lambda p, q: Fraction(_whole(p), _whole(q)),
    "float": float.fromhex,
    "Rational": lambda p, q: sympy.Rational(_whole(p), _whole(q)),
    "Float": _float,
    "Dummy": lambda name, index, facts: sympy.Dummy(_name(name), _whole(index), **_facts(facts)),
    "Symbol": lambda name, facts: sympy.Symbol(_name(name), **_facts(facts)),
    "MatrixSymbol": lambda name, *shape: sympy.MatrixSymbol(_name(name), *_expressions(shape)),
    "IndexedBase": _indexed_base,
    "Function": lambda name, facts, args: sympy.Function(_name(name), **_facts(facts))(*_expressions(args)),
    "named": _NAMED_NUMBERS.__getitem__,
    "call": _call,
}


def decode(data: Any) -> Any:
    if isinstance(data, list):
        return tuple(map(decode, data))
    if isinstance(data, dict):
        ((kind, fields),) = data.items()
        return _DECODERS[kind](*fields)
    return data
