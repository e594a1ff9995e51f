"""`symnet fit --repair`: mend a formula that a table contradicts."""

import sys
from argparse import Namespace
from typing import Any

import numpy as np

import symnet
from symnet.cli.exit_codes import ExitCode
from symnet.cli.fit_table import finite_numbers, read_table, target_of
from symnet.cli.formula import compile_formula, real_number, split_equation, variables
from symnet.cli.printing import print_json
from symnet.cli.wording import reworded
from symnet.errors import SymnetValueError

_ONLY_FOR_FITS = (
    "weights sigma x_sigma bound by shared derive level profile out imaginary output constraint prior trials "
    "covariance doses subject time compare x panels components"
)


def _check_options(options: Namespace) -> None:
    given = [name for name in _ONLY_FOR_FITS.split() if getattr(options, name)]
    if given := given + ["loss"] * (options.loss != "linear") + ["starts"] * (options.starts != 1):
        raise SymnetValueError(f"--repair takes no --{given[0].replace('_', '-')}. Leave it out")
    if options.ops != "exact" or options.domain == "complex":
        raise SymnetValueError("--repair works on real formulas with the exact units. Leave out --ops and --domain")


def run(options: Namespace) -> ExitCode:
    target = target_of(options)
    _check_options(options)
    names = variables(compile_formula(options))
    given = finite_numbers([*options.assignments, *options.fix], names, "real")
    starts = finite_numbers(options.assignments, names, "real")
    table = read_table(options, [target, *(name for name in names if name not in given)], (), ())
    data = table.columns | {name: np.full(len(table.lines), given[name]) for name in given if name not in starts}
    formula = compile_formula(options, parameters=starts).to_sympy() if starts else split_equation(options.formula)[1]
    more: Any = {"tolerance": real_number(options.tolerance, "--tolerance")} if options.tolerance else {}
    with table.naming_lines():
        result = symnet.repair(formula, data, target, progress=sys.stderr.isatty(), **more)
    result.message = reworded(result.message)
    if options.json:
        print_json(result.to_dict() | table.counts)
    else:
        print(result)
    if options.plot:
        result.plot(options.plot, log=options.log)
    return ExitCode.OK if result.ok else ExitCode.FAILED
