"""`symnet fit`: fit or repair a formula on a table."""

import math
import re
from argparse import Namespace
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import symnet
from symnet.cli.data import input_is_piped, opened, whole_columns
from symnet.cli.exit_codes import ExitCode
from symnet.cli.formula import (
    assigned,
    assigned_numbers,
    compile_formula,
    interval,
    listed,
    real_number,
    split_equation,
    variables,
)
from symnet.cli.printing import note, print_json
from symnet.cli.wording import reworded
from symnet.errors import SymnetTypeError, SymnetValueError
from symnet.tables.names import missing_column, near_misses
from symnet.tables.reading import Table

# Shorter names, such as k1 and k2, resemble each other without being misspelt.
_SHORTEST_MISSPELLING = 4


def run(options: Namespace) -> ExitCode:
    equation_target, formula = split_equation(options.formula)
    target = options.target or equation_target
    if not target:
        raise SymnetTypeError("no column to fit. Give --target HEADING, or write the formula as 'HEADING = …'")
    _check_options(options)
    if options.data is None and not input_is_piped(wait=True):
        raise SymnetTypeError("no data to fit. Give --data FILE, or pipe a table in")
    names = variables(compile_formula(options))
    given = assigned_numbers([*options.assignments, *options.fix], names, options.domain)
    for name, value in given.items():
        if not np.isfinite(value):
            raise SymnetValueError(f"the value of {name} is {value}. Give a finite number")
    starts = {name: given[name] for name in assigned(options.assignments, names)}
    unknown = [name for name in names if name not in given]

    needed = [target, *([options.weights] if options.weights else []), *(unknown if options.repair else [])]
    with opened(options, options.data or "-", needed, [name for name in unknown if name not in needed]) as (
        table,
        keys,
    ):
        unmatched = [name for name in unknown if name not in keys]
        # A formula that reads no column is meant only where it is one name, which is then the mean.
        _check_parameters(unmatched, table, lacks_columns=unmatched == unknown and [formula.strip()] != unknown)
        lines, columns = whole_columns(table, keys)
    starts |= _default_starts(unmatched, options.bound)
    complete = _complete_rows(columns, lines, table.source)
    data = {name: column[complete] for name, column in columns.items()}
    data |= {name: np.full(complete.sum(), value) for name, value in given.items() if name not in starts}

    try:
        result, ok = _repair(options, starts, data, target) if options.repair else _fit(options, starts, data, target)
    except SymnetValueError as error:
        kept = lines[complete]
        message = re.sub(r"\brow (\d+)", lambda row: f"line {kept[int(row[1])]} of {table.source}", str(error))
        raise type(error)(message) from error
    if options.json:
        errors = {} if options.repair else {"stderr": result.stderr}
        print_json(result.to_dict() | errors | {"rows": int(complete.sum()), "rows_left_out": int((~complete).sum())})
    else:
        print(result if options.repair else f"{target} = {result.expr}\n{result}")
    if options.plot:
        result.plot(options.plot)
    return ExitCode.OK if ok else ExitCode.FAILED


def _check_options(options: Namespace) -> None:
    if options.repair and (options.weights or options.bound or options.loss != "linear" or options.starts != 1):
        raise SymnetValueError("--repair takes no --weights, --bound, --loss or --starts. Leave them out")
    if options.repair and (options.ops != "exact" or options.domain == "complex"):
        raise SymnetValueError("--repair works on real formulas with the exact units. Leave out --ops and --domain")
    if options.tolerance and not options.repair:
        raise SymnetValueError("--tolerance is for --repair. Add that, or leave this out")


def _default_starts(names: Sequence[str], bounds: Sequence[str]) -> dict[str, float]:
    """1, or where a bound shuts that out, a value inside the bound."""
    starts = dict.fromkeys(names, 1.0)
    for name, text in assigned([word for word in bounds if word.partition("=")[0].strip() in starts], names).items():
        low, high = interval(name, text)
        if low < high and not low <= 1 <= high:
            middle = (low + high) / 2
            starts[name] = middle if math.isfinite(middle) else 2 * low if low > 1 else high - (abs(high) or 1)
    if names:
        values = listed([f"{start:g}" for start in starts.values()]) if set(starts.values()) != {1} else "1"
        note(f"no column for {listed(names)}, so fitted from a start of {values}")
    return starts


def _fit(options: Namespace, starts: Mapping[str, Any], data: Mapping[str, Any], target: str) -> tuple[Any, bool]:
    net = compile_formula(options, parameters=starts, trainable="floats" if options.floats or not starts else ())
    texts = assigned(options.bound, list(net.params), "parameter")
    bounds = {name: interval(name, text) for name, text in texts.items()}
    result = symnet.fit(
        net, data, target, weights=options.weights, bounds=bounds, loss=options.loss, starts=options.starts
    )
    if not result.params:
        note("nothing to fit, so this is the formula's own loss. Name a parameter, or write 2 as 2.0")
    return result, result.converged


def _repair(options: Namespace, starts: Mapping[str, Any], data: Mapping[str, Any], target: str) -> tuple[Any, bool]:
    formula = compile_formula(options, parameters=starts).to_sympy() if starts else split_equation(options.formula)[1]
    more: Any = {"tolerance": real_number(options.tolerance, "--tolerance")} if options.tolerance else {}
    result = symnet.repair(formula, data, target, **more)
    result.message = reworded(result.message)
    return result, result.ok


def _check_parameters(names: Sequence[str], table: Table, lacks_columns: bool) -> None:
    """A name with no column becomes a parameter, unless a column was plainly meant."""
    unused = [heading for index, heading in enumerate(table.header) if index not in table.columns.values()]
    for name in names:
        if len(name) >= _SHORTEST_MISSPELLING and any(near_misses(name, unused)):
            raise SymnetValueError(f"{table.source}: {missing_column([name], table.header, table.header_line)}")
    if names and lacks_columns:
        raise SymnetValueError(f"{table.source}: {missing_column(names, table.header, table.header_line)}")


def _complete_rows(columns: Mapping[str, Any], lines: Any, source: str) -> Any:
    gaps = np.isnan(list(columns.values()))
    complete = ~gaps.any(axis=0)
    if not complete.all():
        row = complete.argmin()
        count = f"{(~complete).sum():,} of {len(lines):,} rows"
        first = f"first on line {lines[row]}, column {list(columns)[gaps[:, row].argmax()]!r}"
        if not complete.any():
            raise SymnetValueError(f"{source}: every row has an empty cell ({first}). Fill in the columns in use")
        note(f"{source}: left out {count} for an empty cell ({first})")
    return complete
