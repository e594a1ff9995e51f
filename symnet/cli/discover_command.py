"""`symnet discover`: the formula, or the differential equations, behind a table."""

import contextlib
import sys
import warnings
from argparse import Namespace
from typing import Any

import symnet
from symnet.cli.exit_codes import ExitCode
from symnet.cli.fit_table import read_table
from symnet.cli.formula import assigned, listed
from symnet.cli.printing import note, print_json
from symnet.errors import SymnetTypeError, SymnetValueError, import_extra


def _names(words: list[str]) -> list[str]:
    return [name.strip() for word in words for name in word.split(",") if name.strip()]


def run(options: Namespace) -> ExitCode:
    targets = [*options.targets, *options.target]
    targets, inputs = _names(targets) if options.time else targets, _names(options.inputs)
    if len(targets) != 1 and not options.time:
        raise SymnetTypeError("name the one column to explain, as in: symnet discover y --data table.csv")
    if options.time and (options.plot or options.front or options.latex):
        raise SymnetValueError("--plot, --front and --latex are for one formula. Leave them out with --time")
    if options.plot:
        import_extra("matplotlib", "plot")
    sigma: Any = options.sigma
    with contextlib.suppress(TypeError, ValueError):
        sigma = float(sigma)
    roles = [name for name in (*targets, options.time, options.weights, sigma) if isinstance(name, str)]
    reads_all = not targets if options.time else not inputs
    renamed = [word.partition("=")[0].strip() for word in options.column] * reads_all
    table = read_table(options, list(dict.fromkeys([*roles, *inputs, *renamed])), (), (), other_numbers=reads_all)
    if reads_all and (found := [name for name in table.columns if name not in (*roles, *inputs)]):
        note(f"the {'states' if options.time else 'inputs'} are {listed(found)}")
    functions = options.functions and [name for name in _names([options.functions]) if name != "none"]
    with table.naming_lines(), warnings.catch_warnings(record=True) as remarks:
        warnings.simplefilter("always", UserWarning)
        result: Any = symnet.discover(
            table.columns,
            targets or None,
            time=options.time,
            inputs=inputs or None,
            functions=functions,
            weights=options.weights,
            sigma=sigma,
            units=assigned(options.unit, list(table.columns), "column") or None,
            max_size=options.max_size,
            max_time=options.max_time,
            max_evaluations=options.max_evaluations,
            seed=options.seed,
            n_jobs=options.jobs,
            progress=sys.stderr.isatty(),
        )
    for remark in remarks:
        note(str(remark.message))
    if outliers := getattr(result, "outliers", None):
        note(f"the outliers are on lines {listed([str(table.lines[row]) for row in outliers])} of {table.source}")
    if options.json:
        print_json(result.to_dict() | table.counts)
    else:
        print(result)
        if options.latex:
            print(result.latex())
        if options.front:
            print(result.front)
    if options.plot:
        result.plot(options.plot)
    return ExitCode.OK
