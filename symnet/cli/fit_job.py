"""From the words of `symnet fit` and its table to calls of `fit`."""

import contextlib
import re
import sys
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

import numpy as np

import symnet
from symnet.cli.fit_table import finite_numbers, read_table, target_of
from symnet.cli.formula import assigned, interval, listed, real_number, split_equation, variables
from symnet.cli.printing import note
from symnet.data.files.layout import Request
from symnet.data.files.names import near_misses
from symnet.data.files.reading import open_table
from symnet.errors import SymnetError, SymnetValueError

# A semicolon between backticks is part of a name.
_EQUATION = re.compile(r"(?:`[^`]*`?|[^;`])+")


def _equations(text: str) -> dict[str | None, str]:
    """The formulas of 'A = …; B = …' by name."""
    pairs = [split_equation(part) for part in _EQUATION.findall(text) if part.strip()] or [(None, text)]
    if len(pairs) > 1 and (None in dict(pairs) or len(dict(pairs)) < len(pairs)):
        raise SymnetValueError("each of several formulas needs a name of its own, as in 'A = a*t; B = b*t'")
    return dict(pairs)


def _heading_or_number(text: str | None) -> Any:
    with contextlib.suppress(TypeError, ValueError):
        return float(text)  # type: ignore[arg-type]
    return text


def _x_sigma(words: list[str], names: list[str]) -> dict[str, Any]:
    """By input. The only input needs no name, and has the empty one."""
    texts = {"": words[0]} if len(words) == 1 and "=" not in words[0] else assigned(words, names)
    return {name: _heading_or_number(text) for name, text in texts.items()}


def _priors(words: Sequence[str]) -> dict[str, tuple[float, float]]:
    priors = {}
    for word in words:
        if not (found := re.fullmatch(r"\s*(.+?)\s*=(.+?)(?:\+/?-|±)(.+)", word)):
            raise SymnetValueError(f"expected --prior NAME=MEAN+-SD, such as k=0.5+-0.1, not {word!r}")
        priors[found[1]] = real_number(found[2], f"the mean of {found[1]}"), real_number(found[3], "its deviation")
    return priors


def _names_in_sigma(sigma: Any, given: Sequence[str]) -> list[str]:
    """The names that --sigma reads, if it may be a formula. A single name is a heading unless it has a value."""
    with contextlib.suppress(SymnetError):
        if isinstance(sigma, str) and ((names := variables(symnet.compile(sigma))) != [sigma] or sigma in given):
            return names
    return []


class FitJob:
    """`texts` are the formula and those to compare it with. All are fitted to the same rows."""

    def __init__(self, options: Namespace) -> None:
        self.options, self.texts = options, [options.formula, *options.compare]
        self._check_options()
        equations = _equations(options.formula)
        self.targets = [str(name) for name in equations] if len(equations) > 1 else [target_of(options)]
        self.targets = [options.target] if options.output else self.targets
        formulas = [self._compile(text, options.domain) for text in self.texts]
        self._domain = "complex" if options.imaginary else formulas[0].domain
        names = list(dict.fromkeys(name for formula in formulas for name in variables(formula)))

        given = [word.partition("=")[0].strip() for word in (*options.assignments, *options.fix)]
        self._sigma = sigma = _heading_or_number(options.sigma)
        in_sigma = [name for name in _names_in_sigma(sigma, given) if name not in self.targets]
        self._of_noise = [*in_sigma, *["dispersion"] * (options.loss == "negative_binomial")]
        self._read_values([*names, *(name for name in self._of_noise if name not in names)])
        self._check_for_some(names)
        self._x_sigma, self._trials = _x_sigma(options.x_sigma, names), _heading_or_number(options.trials)

        is_heading = not _names_in_sigma(sigma, given)
        errors: list[Any] = [sigma if is_heading else None, options.weights, self._trials, *self._x_sigma.values()]
        errors = [name for name in errors if isinstance(name, str)]
        needed = [*self.targets, *errors, *filter(None, (options.imaginary, options.doses))]
        labels = list(dict.fromkeys(filter(None, (*options.by, options.subject, options.output))))
        unknown = [name for name in names if name not in given]
        perhaps = [] if is_heading else [name for name in (sigma, *in_sigma) if name not in given]
        # A gap in one of several outputs spares the others, and a row that is a dose has no measurement.
        has_gaps = len(self.targets) > 1 or options.doses
        gaps = [*self.targets, *errors, *perhaps, options.doses, options.output] if has_gaps else []
        # So no dose is lost for an empty cell: `fit` tells which rows need their inputs.
        gaps += [*unknown, *labels] if options.doses else []
        self.table = read_table(options, needed, unknown, labels, perhaps=perhaps, may_be_empty=gaps)
        self.inputs = [name for name in variables(formulas[0]) if name in self.table.columns and name not in given]
        self._start |= dict.fromkeys(self._parameters([name for name in unknown if name not in self.table.columns]))
        if options.weights:
            note(f"rows with a larger {options.weights} count for more. For errors, give --sigma {options.weights}")
        if sigma not in self.table.columns:
            self._parameters([name for name in perhaps[1:] if name not in (*self.table.columns, *names, "y")])
        self._covariance = self._read_covariance() if options.covariance else None

    def _check_options(self) -> None:
        options, equations = self.options, _equations(self.options.formula)
        if options.output and (not options.target or None in equations):
            raise SymnetValueError(
                "--output needs the column of values in --target, and a formula for each label: 'A = a*t; B = b*t'"
            )
        if len(equations) > 1 and (options.imaginary or (options.target and not options.output)):
            raise SymnetValueError("several formulas name their own columns. Leave out --target and --imaginary")
        if (options.subject or options.time) and not options.doses:
            raise SymnetValueError("--subject and --time are for --doses. Add that, or leave them out")
        if (options.output or options.doses) and (options.ops != "exact" or not options.rewrite):
            raise SymnetValueError("--output and --doses take no --ops and no --no-rewrite. Leave those out")
        for text in options.compare:
            if set(_equations(text)) not in (set(equations), *[{None}] * (len(equations) == 1 and not options.output)):
                raise SymnetValueError(f"--compare {text!r} is not for the same columns as the formula. Name those")

    def _check_for_some(self, names: Sequence[str]) -> None:
        """With --compare, each option must suit some formula. Otherwise `fit` has the message."""
        options, known = self.options, {*names, *self._of_noise}
        exprs = [*options.constraint, *_priors(options.prior), *self._shared] if options.compare else []
        if absent := [name for expr in exprs for name in variables(symnet.compile(expr)) if name not in known]:
            raise SymnetValueError(f"no formula has a parameter {absent[0]!r}. Choose from: {listed(sorted(known))}")

    @property
    def _shared(self) -> list[str]:
        return [name.strip() for word in self.options.shared for name in word.split(",")]

    def _compile(self, text: str, domain: str | None, **more: Any) -> Any:
        equations, options = _equations(text), self.options
        expr = equations if len(equations) > 1 or options.output else next(iter(equations.values()))
        return symnet.compile(expr, domain=domain, ops=options.ops, rewrite=options.rewrite, **more)

    def _read_values(self, names: Sequence[str]) -> None:
        options = self.options
        texts = assigned([*options.assignments, *options.fix], names)
        automatic = [name for name, text in texts.items() if text == "auto"]
        guesses = [word for word in options.assignments if word.partition("=")[0].strip() not in automatic]
        self._start = finite_numbers(guesses, names, self._domain) | dict.fromkeys(automatic)
        self._fixed = finite_numbers(options.fix, names, self._domain)

    def _parameters(self, names: list[str]) -> list[str]:
        if names:
            note(f"no column for {listed(names)}, so fitted from a start that the data suggest")
        for name in names:
            if guess := next(iter(near_misses(name, self.table.spare)), None):
                note(f"{name} is a parameter. If the column {guess!r} was meant, give --column '{name}={guess}'")
        return names

    def _read_covariance(self) -> Any:
        """It has a row and a column for each value in the data file, even for those in rows that are left out."""
        path, table, is_kept = self.options.covariance, self.table, np.repeat(self.table.is_kept, len(self.targets))
        if table.rows_left_out > (~table.is_kept).sum():
            raise SymnetValueError("--covariance cannot follow --skip-bad-rows. Empty the bad cells instead")
        headings = [f"c{number + 1}" for number in range(len(is_kept))]
        request = Request(headings, header=headings, decimal={"point": ".", "comma": ","}.get(self.options.decimal))
        shape = f"--covariance must be {len(headings):,} rows of {len(headings):,} numbers, one for each value"
        try:
            with open_table(path, request, note) as file:
                blocks = [np.column_stack([block.numbers[name] for name in headings]) for block in file.blocks()]
        except SymnetValueError as error:
            raise SymnetValueError(f"{shape}, with no headings. {error}") from error
        if (rows := sum(map(len, blocks))) != len(headings):
            raise SymnetValueError(f"{shape}, but {path} has {rows:,} rows")
        return np.vstack(blocks)[np.ix_(is_kept, is_kept)]

    def fit(self, text: str) -> Any:
        """Options that name parameters apply to those that this formula has."""
        options, data, names = self.options, self.table.columns, variables(self._compile(text, self._domain))
        own = {*names, *self._of_noise} - {name for name in data if name not in self._start and name not in self._fixed}
        start, fixed = ({n: v for n, v in given.items() if n in own} for given in (self._start, self._fixed))
        values = {name: 1.0 if value is None else value for name, value in (start | fixed).items() if name in names}
        has_floats = options.floats or not any(name in names for name in start)
        net = self._compile(text, self._domain, parameters=values, trainable="floats" if has_floats else ())
        own |= set(net.params)
        is_first = text is self.texts[0]

        def applies(expr: str) -> bool:
            return len(self.texts) == 1 or own.issuperset(variables(symnet.compile(expr)))

        free = [name for name in dict.fromkeys((*net.params, *self._of_noise, *self._start)) if name not in self._fixed]
        bounds = assigned(
            [word for word in options.bound if is_first or applies(word.partition("=")[0])], free, "parameter"
        )
        if options.imaginary:
            data = data | {self.targets[0]: data[self.targets[0]] + 1j * data[options.imaginary]}
        if options.output or options.doses:
            start = {name: value.item() for name, value in net.params.items() if name not in fixed} | start
            net = net.to_sympy(substitute=False)
        doses = options.doses and symnet.Doses(options.doses, subject=options.subject, time=options.time)
        return symnet.fit(
            net,
            data,
            self.targets[0] if len(self.targets) == 1 else {name: name for name in self.targets},
            start,
            fixed=fixed,
            bounds={name: interval(name, limits) for name, limits in bounds.items() if name in own},
            constraints=list(filter(applies, options.constraint)),
            priors={expr: prior for expr, prior in _priors(options.prior).items() if applies(expr)},
            sigma=self._sigma,
            x_sigma=self._x_sigma.get("", self._x_sigma) or None,
            weights=options.weights,
            covariance=self._covariance,
            trials=self._trials,
            loss=options.loss,
            output=options.output,
            doses=doses,
            by=options.by or None,
            shared=list(filter(applies, self._shared)),
            starts=options.starts,
            progress=sys.stderr.isatty(),
        )
