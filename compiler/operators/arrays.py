"""A special function on NumPy arrays: SciPy where it is right, and mpmath, row by row, where it has no answer."""

import functools
import importlib
import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import mpmath
import numpy as np

Array: TypeAlias = np.ndarray[Any, Any]

_BITS = 80
_HIGHEST_ORDER = 1e4
_NO_VALUE = (ArithmeticError, ValueError, NotImplementedError, RecursionError, mpmath.libmp.NoConvergence)
_thread = threading.local()


class _LateSciPy:
    """`scipy.special`, which is slow to import and which most formulas do not need."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(importlib.import_module("scipy.special"), name)


special = _LateSciPy()


def in_scipy(name: str, part: int | None = None) -> Callable[..., Array]:
    """A function of `scipy.special`, or one of its several results."""
    return lambda *args: getattr(special, name)(*args) if part is None else getattr(special, name)(*args)[part]


def in_mpmath(name: str, **options: Any) -> Callable[..., Any]:
    return lambda mp, *args: getattr(mp, name)(*args, **options)


def is_whole(x: Array) -> Array:
    whole: Array = np.isfinite(x) & (x == np.floor(x))
    return whole


def extended(x: Array) -> Array:
    """In long doubles, whose 11 more bits on x86 make up for the size of a logarithm."""
    return x.astype(np.clongdouble if np.iscomplexobj(x) else np.longdouble)


def is_pole(x: Array) -> Array:
    """Whether gamma has a pole there."""
    pole: Array = (x <= 0) & is_whole(x)
    return pole


@dataclass(frozen=True)
class Recipe:
    """How to compute one function. The vectorised forms take flat arrays, and give NaN where they have no answer."""

    # (mpmath context, *numbers) -> the value, for the rows that are left.
    precise: Callable[..., Any] | None = None
    real: Callable[..., Array] | None = None
    # The `orders` reach it as real arrays.
    complex: Callable[..., Array] | None = None
    orders: Sequence[int] = ()
    # Real arguments -> whether the value is known not to be real.
    leaves_reals: Callable[..., Array] | None = None
    # The limits as the last argument goes to -inf and to inf.
    limits: tuple[float, float] | None = None
    # mpmath's time grows without bound with its arguments, and one wild row must not stall a batch.
    reach: float = 1e20
    # For values beyond the floats' range: arguments -> (f, s) with the value f·exp(s), where s is a long double.
    logarithmic: Callable[..., tuple[Array, Array]] | None = None
    complex_logarithmic: Callable[..., tuple[Array, Array]] | None = None

    def reaches(self, args: Sequence[Array]) -> Any:
        """The rows that `precise` may be given."""
        limits = (_HIGHEST_ORDER if position in self.orders else self.reach for position in range(len(args)))
        return functools.reduce(np.logical_and, (abs(arg) <= limit for arg, limit in zip(args, limits, strict=True)))

    def __call__(self, args: Sequence[Array], *, precise: bool = True) -> Array:
        with np.errstate(all="ignore"):
            result, open_rows = self._complex(args) if np.iscomplexobj(args[0]) else self._real(args)
            open_rows &= np.isnan(result)
            if self.precise is None or not precise or not open_rows.any():
                return result
            for row in np.flatnonzero(open_rows & self.reaches(args)):
                value = complex(precisely(self.precise, lambda mp, row=row: [arg[row].item() for arg in args]))  # type: ignore[misc]
                result[row] = value if np.iscomplexobj(result) else math.nan if value.imag else value.real
        return result

    def _real(self, args: Sequence[Array]) -> tuple[Array, Array]:
        """The values, and the rows that may have one."""
        result = np.array(self.real(*args), dtype=float) if self.real else np.full(len(args[0]), math.nan)
        if self.limits:
            far = np.isinf(args[-1]) | np.isnan(result) & (abs(args[-1]) > self.reach)
            result[far] = np.where(args[-1][far] < 0, *self.limits)
        inside = ~_anywhere(np.isnan, args)
        if self.leaves_reals:
            inside &= ~self.leaves_reals(*args)
        result[~inside] = math.nan
        return result, inside

    def _complex(self, args: Sequence[Array]) -> tuple[Array, Array]:
        result = np.full(len(args[0]), complex(math.nan, math.nan))
        # The real forms are the more accurate, and on a cut where SymPy's value is real they alone give it.
        on_axis = _everywhere(np.isreal, args)
        values = self._real([arg.real[on_axis] for arg in args])[0]
        result[on_axis] = np.where(np.isnan(values), result[on_axis], values)
        if self.complex:
            rows = np.isnan(result) & _everywhere(np.isreal, [args[position] for position in self.orders])
            # Adding zero turns -0.0 into 0.0, which is on SymPy's side of a cut.
            operands = (arg.real[rows] if i in self.orders else arg[rows] + 0j for i, arg in enumerate(args))
            result[rows] = self.complex(*operands)
        return result, np.ones(len(result), dtype=bool)


def direct(mpmath_name: str, scipy_name: str, part: int | None = None, **fields: Any) -> Recipe:
    """A function that SciPy has for real and complex arguments alike."""
    return Recipe(in_mpmath(mpmath_name), in_scipy(scipy_name, part), in_scipy(scipy_name, part), **fields)


def _everywhere(test: Callable[[Array], Any], args: Sequence[Array]) -> Any:
    return functools.reduce(np.logical_and, map(test, args), np.True_)


def _anywhere(test: Callable[[Array], Any], args: Sequence[Array]) -> Any:
    return functools.reduce(np.logical_or, map(test, args))


def precisely(function: Callable[..., Any], numbers: Callable[[Any], Sequence[Any]]) -> Any:
    """The value at `numbers(an mpmath context)`, as one of its numbers: infinite at a pole, NaN if it has none."""
    # mpmath changes a context's precision as it works, so each thread has its own.
    if not hasattr(_thread, "context"):
        _thread.context = mpmath.MPContext()
        _thread.context._mp = _thread.context
    mp = _thread.context
    mp.prec = _BITS
    try:
        return mp.convert(function(mp, *(mp.convert(x if x.imag else x.real) for x in numbers(mp))))
    except _NO_VALUE as refusal:
        is_pole = isinstance(refusal, ZeroDivisionError) or "pole" in str(refusal)
        return mp.inf if is_pole else mp.mpc(math.nan, math.nan)
