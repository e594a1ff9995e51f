"""`symnet fit`: fit or repair a formula on a table."""

import re
from argparse import Namespace
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import symnet
from symnet.cli.data import input_is_piped, opened, whole_columns
from symnet.cli.exit_codes import ExitCode
from symnet.cli.formula import assigned, assigned_numbers, compile_formula, interval, listed, split_equation, variables
from symnet.cli.printing import note, print_json
from symnet.errors import SymnetTypeError, SymnetValueError
from symnet.tables.names import missing_column, near_misses
from symnet.tables.reading import Table

# Shorter names, such as k1 and k2, resemble each other without being misspelt.
_SHORTEST_MISSPELLING = 4


def run(options: Namespace) -> ExitCode:
    equation_target, _ = split_equation(options.formula)
    target = options.target or equation_target
    if not target:
        raise SymnetTypeError("no column to fit. Give --target HEADING, or write the formula as 'HEADING = …'")
    if options.repair and (options.weights or options.bound or options.loss != "linear" or options.starts != 1):
        raise SymnetValueError("--repair takes no --weights, --bound, --loss or --starts. Leave them out")
    if options.repair and (options.ops != "exact" or options.domain == "complex"):
        raise SymnetValueError("--repair works on real formulas with the exact units. Leave out --ops and --domain")
    if options.data is None and not input_is_piped(wait=True):
        raise SymnetTypeError("no data to fit. Give --data FILE, or pipe a table in")
    names = variables(compile_formula(options))
    given = assigned_numbers([*options.assignments, *options.fix], names, options.domain)
    starts = {name: given[name] for name in assigned(options.assignments, names)}
    unknown = [name for name in names if name not in given]

    needed = [target, *([options.weights] if options.weights else []), *(unknown if options.repair else [])]
    with opened(options, options.data or "-", needed, [name for name in unknown if name not in needed]) as (
        table,
        keys,
    ):
        unmatched = [name for name in unknown if name not in keys]
        _check_parameters(unmatched, table, uses_a_column=len(unmatched) < len(unknown))
        lines, columns = whole_columns(table, keys)
    if unmatched:
        note(f"no column for {listed(unmatched)}, so fitted from a start of 1")
    starts |= dict.fromkeys(unmatched, 1.0)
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


def _fit(options: Namespace, starts: Mapping[str, Any], data: Mapping[str, Any], target: str) -> tuple[Any, bool]:
    net = compile_formula(options, parameters=starts, trainable="floats" if options.floats or not starts else ())
    bounds = {name: interval(name, text) for name, text in assigned(options.bound, list(net.params)).items()}
    result = symnet.fit(
        net, data, target, weights=options.weights, bounds=bounds, loss=options.loss, starts=options.starts
    )
    if not result.params:
        note("nothing to fit, so this is the formula's own loss. Name a parameter, or write 2 as 2.0")
    return result, result.converged


def _repair(options: Namespace, starts: Mapping[str, Any], data: Mapping[str, Any], target: str) -> tuple[Any, bool]:
    formula = compile_formula(options, parameters=starts).to_sympy() if starts else split_equation(options.formula)[1]
    result = symnet.repair(formula, data, target)
    return result, result.ok


def _check_parameters(names: Sequence[str], table: Table, uses_a_column: bool) -> None:
    """A name with no column becomes a parameter, unless a column was plainly meant."""
    unused = [heading for index, heading in enumerate(table.header) if index not in table.columns.values()]
    for name in names:
        if len(name) >= _SHORTEST_MISSPELLING and any(near_misses(name, unused)):
            raise SymnetValueError(f"{table.source}: {missing_column([name], table.header, table.header_line)}")
    if len(names) > 1 and not uses_a_column:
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
