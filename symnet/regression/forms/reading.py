"""A user's form, read and checked: which of its names are columns, which are parameters and which are unknowns."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import sympy
from sympy.core.alphabets import greeks
from sympy.core.function import AppliedUndef

from symnet.compiler.frontend.leaves import listing
from symnet.compiler.frontend.naming import head, name_of
from symnet.compiler.frontend.supplied import SuppliedFunctions
from symnet.compiler.frontend.text_tokens import tokens
from symnet.compiler.frontend.vocabulary import callees
from symnet.compiler.solvers.ode.expression import ODESolution
from symnet.data.files.names import near_misses
from symnet.errors import SymnetTypeError, SymnetValueError
from symnet.fitting.formula import as_sympy, warn
from symnet.regression.model import DEFAULT_FUNCTIONS

# The functions whose names are typed often enough to be mistyped.
_COMMON = (*DEFAULT_FUNCTIONS, "sqrt", "abs", "sign", "erfc", "gamma", "asinh", "acosh", "atanh", "log10", "lambertw")
_COMMON += ("besselj", "bessely", "besseli", "besselk", "piecewise", "heaviside", "integral")
# These are one letter away from such a name, and are meant.
_WORDS = frozenset((*greeks, "cost", "sink", "tank", "lag", "ads", "gain", "err"))
# Other libraries have these, so a user may take them for built-in.
_ELSEWHERE = frozenset(("sigmoid", "logistic", "expit", "logit", "softplus", "softmax", "j0", "j1", "bessel", "lg"))
# What text may call besides the functions of `compile`.
_CALCULUS = {"diff": sympy.Derivative, "derivative": sympy.Derivative, "limit": sympy.Limit, "subs": sympy.Subs}


class Written(NamedTuple):
    """A formula for each target, and the names in them.

    `unknowns` has, by name, each unknown as the user sees it, in terms of the function of that name that is searched
    for. The two are the same, unless physical units have given a part of it, or it is a probability.
    """

    exprs: tuple[sympy.Expr, ...]
    columns: tuple[sympy.Symbol, ...]
    parameters: tuple[sympy.Symbol, ...]
    unknowns: dict[str, sympy.Lambda]

    @property
    def named(self) -> dict[str, sympy.Lambda]:
        """The unknowns that the user has written. A search with no form has none."""
        return {name: unknown for name, unknown in self.unknowns.items() if not name.endswith("()")}

    @property
    def is_whole(self) -> bool:
        """Whether nothing is known: the form is one unknown of all the columns."""
        return len(self.exprs) == 1 and isinstance(self.exprs[0], AppliedUndef) and self.exprs[0].args == self.columns

    @property
    def has_equations(self) -> bool:
        """Whether an unknown stands inside differential equations."""
        return any(calls_in(each.args[0]) for expr in self.exprs for each in expr.atoms(ODESolution))

    def with_log_odds(self) -> "Written":
        """For a probability that is just an unknown: the function that is searched for is its log odds."""
        (call,) = self.exprs
        own = self.unknowns[call.name]
        unknown = sympy.Lambda(own.variables, 1 / (1 + sympy.exp(-own.expr)))
        return self._replace(exprs=(unknown(*call.args),), unknowns=self.unknowns | {call.name: unknown})

    def searches_log_odds(self, name: str) -> bool:
        return bool(self.unknowns[name].expr.has(sympy.exp))

    def written_out(self, expr: sympy.Expr, bodies: Sequence[sympy.Lambda]) -> sympy.Expr:
        """With a formula for each function that is searched for, and with its derivatives worked out."""
        expr = with_functions(expr, dict(zip(self.unknowns, bodies, strict=True)))
        return expr.replace(lambda part: isinstance(part, sympy.Derivative | sympy.Subs), lambda part: part.doit())

    def arguments(self, name: str) -> tuple[sympy.Expr, ...]:
        """Of the function that is searched for, in the variables of the unknown."""
        (call,) = self.unknowns[name].expr.atoms(AppliedUndef)
        return tuple(call.args)


def calls_in(*exprs: sympy.Basic) -> list[Any]:
    """The distinct calls of undefined functions, each after those in its arguments."""
    parts = (part for expr in exprs for part in sympy.postorder_traversal(expr))
    return list(dict.fromkeys(part for part in parts if isinstance(part, AppliedUndef)))


def with_functions(expr: Any, functions: Mapping[str, Any]) -> Any:
    """With each call of one of these names replaced by what the function gives."""
    return expr.replace(
        lambda part: isinstance(part, AppliedUndef) and part.name in functions,
        lambda call: functions[call.name](*call.args),
    )


def called_names(text: str) -> list[str]:
    """Those that are no function of `compile`."""
    known = callees(SuppliedFunctions(None))
    return list(dict.fromkeys(t.value for t in tokens(text) if t.kind == "call" and t.value not in known))


def undefined(text: Any, names: Collection[str]) -> Any:
    """Text, or a part of its parse tree, in SymPy, with undefined functions of these names."""
    return as_sympy(text, dict.fromkeys(names, lambda *_: None))


def with_calculus(expr: Any) -> Any:
    """`diff`, `limit` and `subs` as SymPy's unevaluated objects."""
    for call in calls_in(expr):
        if kind := _CALCULUS.get(call.name.lower()):
            try:
                return with_calculus(expr.xreplace({call: kind(*call.args)}))
            except (TypeError, ValueError, NotImplementedError) as error:
                examples = "diff(y, x), diff(y, x, 2), limit(y, x, oo) or subs(y, x, 0)"
                raise SymnetValueError(f"{call} cannot be read. Write it like {examples}") from error
    return expr


def _slips(name: str) -> Iterator[str]:
    """Patterns of the names that one slip of the fingers turns into this one."""
    for k in range(len(name) + 1):
        before, after = re.escape(name[:k]), name[k:]
        yield from (f"{before}.?{re.escape(after[skipped:])}" for skipped in (0, 1))
        yield before + re.escape(after[1::-1] + after[2:])


def _check_spelling(name: str) -> None:
    if name.lower() in _ELSEWHERE:
        raise SymnetValueError(
            f"the form calls {name!r}, which is no built-in function. Write it out, give it in functions, or if it is "
            "an unknown function, give it another name, such as f"
        )
    if len(name) < 3 or name.lower() in _WORDS:
        return
    known = callees(SuppliedFunctions(None))
    pattern = re.compile("|".join(_slips(name.lower())))
    close = [each for each in known if each.lower() == name.lower()] or list(filter(pattern.fullmatch, _COMMON))
    if close:
        guesses = " or ".join(
            one if one in known else next((each for each in known if each.lower() == one), one) for one in close[:3]
        )
        raise SymnetValueError(
            f"the form calls {name!r}, which is no function. Did you mean {guesses}? If it is an unknown function, "
            "give it another name, such as f"
        )


def _expression(given: Any, target: str, operators: Mapping[str, Any]) -> tuple[sympy.Expr, list[str]]:
    """The formula, and the names of the unknowns as they were written."""
    if isinstance(given, str):
        given = re.sub(rf"^\s*`?{re.escape(target)}`?\s*==?", "", given)
        names = called_names(given)
        given = undefined(given, [*names, *operators])
    else:
        if isinstance(given, sympy.Equality) and target in map(str, given.args):
            given = given.rhs if str(given.lhs) == target else given.lhs
        names = [call.name for call in calls_in(given)] if isinstance(given, sympy.Expr) else []
    if not isinstance(given, sympy.Expr) or given.is_Matrix:
        raise SymnetTypeError(
            f"a form is one formula for {target!r}, as text or SymPy, such as 'f(x)*g(z)', and not {head(given)}"
        )
    for call in calls_in(given):
        if call.name in operators and len(call.args) != (count := len(operators[call.name].variables)):
            raise SymnetValueError(f"the form has {head(call)}, but the operator {call.name} takes {count} arguments")
    expr = with_functions(with_calculus(given), operators)
    # A sum of a few terms is written out.
    expr = expr.replace(lambda part: isinstance(part, sympy.Sum) and part.has(AppliedUndef), lambda part: part.doit())
    return expr, [name for name in names if name not in operators and name.lower() not in _CALCULUS]


def _variables(calls: Sequence[Any]) -> tuple[sympy.Symbol, ...]:
    """An unknown's variables are named after its arguments if those are plain, and else u, v and w."""
    first = min((call.args for call in calls), key=lambda args: [(not arg.is_Symbol, str(arg)) for arg in args])
    is_plain = [arg.is_Symbol and first.count(arg) == 1 for arg in first]
    taken = {name_of(arg) for arg in first} | {call.name for call in calls}
    spare = (name for name in ("u", "v", "w", *(f"u{k}" for k in range(2 * len(first)))) if name not in taken)
    # The states of a differential equation are dummies.
    first = [sympy.Symbol(arg.name) if arg.is_Dummy else arg for arg in first]
    return tuple(arg if plain else sympy.Symbol(next(spare)) for arg, plain in zip(first, is_plain, strict=True))


def _unknown(name: str, calls: Sequence[Any], parameters: Collection[sympy.Symbol], columns: Sequence[str]) -> Any:
    if not calls:
        raise SymnetValueError(f"the unknown {name} cancels out of the form, so it has no effect on the target")
    if other := next((call for call in calls if len(call.args) != len(calls[0].args)), None):
        raise SymnetValueError(
            f"the unknown {name} is called with differing numbers of arguments, in {calls[0]} and {other}. "
            "Give it the same number each time, or give the two functions different names"
        )
    if not calls[0].args:
        raise SymnetValueError(f"the unknown {name}() has no argument. For a number, write a parameter: {name}")
    for arguments in zip(*(call.args for call in calls), strict=True):
        if all(argument.free_symbols.issubset(parameters) for argument in arguments):
            guess = next(near_misses(str(arguments[0]), columns), None)
            remedy = f"Did you mean {guess!r}?" if guess else f"The data have {listing(list(columns))}"
            raise SymnetValueError(f"the argument {arguments[0]} of the unknown {name} reads no column. {remedy}")
    variables = _variables(calls)
    return sympy.Lambda(variables, sympy.Function(name)(*variables))


def read_form(
    forms: Sequence[Any], targets: Sequence[str], columns: Sequence[str], operators: Mapping[str, Any]
) -> Written:
    """`columns` are the names that the form may read, and `operators` are the user's own functions."""
    exprs, named = zip(*(_expression(*pair, operators) for pair in zip(forms, targets, strict=True)), strict=True)
    # A name is one symbol, whatever was assumed about it in each place.
    by_name = {each.name: each for each in sympy.ordered(sympy.Tuple(*exprs).free_symbols)}
    exprs = tuple(expr.xreplace({each: by_name[each.name] for each in expr.free_symbols}) for expr in exprs)
    calls = calls_in(*exprs)
    names = list(dict.fromkeys([*(call.name for call in calls), *(name for each in named for name in each)]))
    for name in names:
        _check_spelling(name)
        if name in by_name or name in columns:
            raise SymnetValueError(
                f"{name!r} is {'a column' if name in columns else 'a parameter'}, and the form also calls it as a "
                f"function. For a product write {name}*(...); for an unknown function, choose another name"
            )
    if read := [name for name in targets if name in by_name]:
        raise SymnetValueError(f"the form reads the target {read[0]!r}. Solve it for that, as with symnet.implicit")
    parameters = tuple(symbol for name, symbol in by_name.items() if name not in columns)
    unknowns = {name: _unknown(name, [c for c in calls if c.name == name], parameters, columns) for name in names}
    spare = [name for name in columns if name not in by_name]
    for solution in sympy.Tuple(*exprs).atoms(ODESolution):
        if (clock := solution.args[2]) in parameters and not set(by_name) & set(columns) - set(
            map(str, solution.args[0].free_symbols)
        ):
            raise SymnetValueError(
                f"the equations' time, {clock}, is no column. Name it after the right one of {listing(spare)}"
            )
    for symbol in parameters:
        if symbol.name == "e" and any(
            power.base == symbol and power.exp.free_symbols for power in sympy.Tuple(*exprs).atoms(sympy.Pow)
        ):
            warn("'e' is fitted as a parameter. For the exponential function, write exp(...)")
        elif guess := next(
            chain((n for n in spare if n.lower() == symbol.name.lower()), near_misses(symbol.name, spare)), None
        ):
            warn(f"{symbol.name!r} is fitted as a parameter. If the column {guess!r} was meant, write that")
    return Written(exprs, tuple(by_name[name] for name in columns if name in by_name), parameters, unknowns)


def whole_formula_unknown(columns: Sequence[sympy.Symbol], target: str) -> Written:
    """The form of a search that was given none. Its one unknown has a name that no text can call."""
    name = f"{target}()"
    call = sympy.Function(name)(*columns)
    return Written((call,), tuple(columns), (), {name: sympy.Lambda(tuple(columns), call)})
