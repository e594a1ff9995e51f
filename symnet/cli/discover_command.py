"""`symnet discover`: the formula, or the differential equations, behind a table."""

import contextlib
import json
import sys
import warnings
from argparse import Namespace
from pathlib import Path
from typing import Any

import symnet
from symnet.cli.exit_codes import ExitCode
from symnet.cli.formula import assigned, interval, listed
from symnet.cli.options import REPEATED, Commands, add_command, add_data, integer, restored
from symnet.cli.printing import note, print_json
from symnet.errors import FileAccessError, SymnetTypeError, SymnetValueError, import_extra


def seconds(word: str) -> float:
    return float(restored(word))


def declare(commands: Commands) -> None:
    parser = add_command(
        commands,
        "discover",
        "find the formula behind a table, or the differential equations behind trajectories",
        "symnet discover period --data planets.csv --plot law.png",
        "symnet discover rate --data runs.csv --inputs T,c --sigma error --functions exp,log",
        "symnet discover cases --data visits.csv --loss poisson --predict next.csv --out predicted.csv",
        "symnet discover rate --data runs.csv --form 'exp(-E/T)*f(c)' --constraint 'f(0) = 0'",
        "symnet discover rate --data assays.csv --by enzyme",
        "symnet discover --time t --data populations.csv --plot simulation.png",
    )
    parser.set_defaults(assignments=[])
    parser.add_argument("targets", nargs="*", metavar="TARGET", help="the column to explain; with --time, the states")
    parser.add_argument("--target", **REPEATED, metavar="HEADING", help="the same")
    parser.add_argument("--inputs", **REPEATED, metavar="NAMES", help="such as x,y; default: all other columns")
    parser.add_argument("--category", **REPEATED, metavar="NAMES", help="columns whose numbers are only labels")
    parser.add_argument("--time", metavar="HEADING", help="find differential equations in this column")
    parser.add_argument("--order", type=integer, metavar="N", help="with --time: 1 or 2; default: 2 where 1 fails")
    parser.add_argument("--sigma", metavar="HEADING", help="the target's standard deviations: a column or a number")
    parser.add_argument("--weights", metavar="HEADING", help="relative weights, one over each row's variance")
    parser.add_argument("--loss", metavar="NAME", help="linear, binomial, poisson, huber, soft_l1 or cauchy")
    parser.add_argument("--no-outliers", action="store_true", help="let every row count")
    parser.add_argument("--unit", **REPEATED, metavar="NAME=UNIT", help="for every column in use, such as v=m/s")

    group = parser.add_argument_group("what is known")
    group.add_argument("--form", **REPEATED, metavar="FORMULA", help="such as 'f(x)*g(z) + c'; one for each target")
    group.add_argument("--by", **REPEATED, metavar="NAMES", help="one formula for all groups of rows with these labels")
    group.add_argument("--constraint", **REPEATED, metavar="RELATION", help="such as 'diff(y, x) >= 0' or 'f(0) = 0'")
    group.add_argument("--range", **REPEATED, metavar="NAME=LOW:HIGH", help="where the constraints hold")

    group = parser.add_argument_group("search")
    group.add_argument("--start", **REPEATED, metavar="FORMULA", help="to go on from; with --form, c=2 or f=x^2")
    group.add_argument(
        "--resume", **REPEATED, dest="start_files", metavar="FILE", help="go on from an earlier output of --json"
    )
    group.add_argument("--functions", metavar="NAMES", help="those allowed, such as exp,sin, or none; default: all")
    group.add_argument("--max-size", type=integer, default=60, metavar="N", help="the largest complexity")
    group.add_argument("--max-time", type=seconds, metavar="SECONDS", help="default: 30")
    group.add_argument("--max-evaluations", type=integer, metavar="N", help="a budget that reproduces a run")
    group.add_argument("--seed", type=integer, default=0)
    group.add_argument("--jobs", type=integer, metavar="N", help="how many processes search; -1 is one for each core")

    group = parser.add_argument_group("results")
    group.add_argument("--front", action="store_true", help="print the best formula of each complexity too")
    group.add_argument("--latex", action="store_true", help="print the formula as LaTeX too")
    group.add_argument("--plot", metavar="FILE", help="save a picture of the formula and the front")
    group.add_argument("--predict", metavar="FILE", help="a table of other rows to predict; needs --out")
    group.add_argument("--out", metavar="FILE", help="a CSV table of the rows with their predictions and 95%% bands")
    add_data(parser)


def _names(words: list[str]) -> list[str]:
    return [name.strip() for word in words for name in word.split(",") if name.strip()]


def _check(options: Namespace, targets: list[str]) -> None:
    """Before the search, so that none is lost to a slip in the options."""
    if len(options.form) > 1 and options.out:
        raise SymnetValueError("--out is for one target. Leave it out, or give one --form")
    if len(targets) != max(len(options.form), 1) and not options.time:
        raise SymnetTypeError("name the one column to explain, as in: symnet discover y --data table.csv")
    if options.predict and not options.out:
        raise SymnetValueError("--predict needs a place for its predictions. Give --out FILE")
    if options.plot:
        import_extra("matplotlib", "plot")


def _earlier_result(path: str) -> Any:
    try:
        result = json.loads(Path(path).read_bytes())
    except OSError as error:
        raise FileAccessError(f"{path} cannot be read ({error.strerror}). Check its name") from error
    except ValueError:
        result = None
    if not isinstance(result, dict) or "expr" not in result:
        raise SymnetValueError(f"{path} is no result of symnet discover. Save one with --json")
    return result


def _named_start(word: str) -> dict[str, Any]:
    name, _, text = (part.strip() for part in word.partition("="))
    if not text:
        raise SymnetValueError(f"with --form, a start says what it is for, as in c=2 or f=x^2, unlike {word!r}")
    with contextlib.suppress(ValueError):
        return {name: float(text)}
    return {name: text}


def _write_predictions(result: Any, columns: dict[str, Any], path: str) -> None:
    """There is no prediction band for a yes/no target, or where the rows had different weights."""
    from symnet.cli.fit_output import write_columns

    if hasattr(result, "simulate"):
        added = {f"{state}_simulated": values for state, values in result.simulate(columns).items()}
    else:
        added = {"predicted": result.predict(columns)}
        added["confidence_low"], added["confidence_high"] = result.band(columns)
        with contextlib.suppress(SymnetValueError):
            added["prediction_low"], added["prediction_high"] = result.band(columns, kind="prediction")
    given = {name: ["" if cell is None else cell for cell in column] for name, column in columns.items()}
    write_columns(given | {name + "_" * (name in given): values for name, values in added.items()}, path)


def run(options: Namespace) -> ExitCode:
    from symnet.cli.fit_table import read_table

    targets = [*options.targets, *options.target]
    targets, inputs = _names(targets) if options.time else targets, _names(options.inputs)
    _check(options, targets)
    start = [*(map(_named_start, options.start) if options.form else options.start)]
    start += map(_earlier_result, options.start_files)
    sigma: Any = options.sigma
    with contextlib.suppress(TypeError, ValueError):
        sigma = float(sigma)
    roles = [name for name in (*targets, options.time, options.weights, sigma) if isinstance(name, str)]
    by = _names(options.by)
    reads_all, labels = not targets if options.time else not inputs, [*_names(options.category), *by]
    renamed = [word.partition("=")[0].strip() for word in options.column] * reads_all

    def read(source: Namespace, names: list[str]) -> Any:
        needed = [name for name in dict.fromkeys(names) if name not in labels]
        return read_table(source, needed, (), labels, other_numbers=reads_all, as_it_is=True)

    table = new = read(options, [*roles, *inputs, *renamed])
    if options.predict:
        of_inputs = [
            word for word in options.column if word.partition("=")[0].strip() not in set(roles) - {options.time}
        ]
        source = Namespace(**vars(options) | {"data": options.predict, "column": of_inputs})
        new = read(
            source, [name for name in (*inputs, *renamed) if name not in roles] + [options.time] * bool(options.time)
        )
    ranges = (word.partition("=")[::2] for word in options.range)
    found = (
        [name for name in table.columns if name not in (*roles, *inputs, *by)] if reads_all and not options.form else []
    )
    if options.time and reads_all:
        # Columns of text, such as the name of a site, are no states.
        targets = found = [name for name in found if name in labels or table.columns[name].dtype.kind != "O"]
    if found:
        note(f"the {'states' if options.time else 'inputs'} are {listed(found)}")
    functions = options.functions and [name for name in _names([options.functions]) if name != "none"]
    with table.naming_lines(), warnings.catch_warnings(record=True) as remarks:
        warnings.simplefilter("always", UserWarning)
        result: Any = symnet.discover(
            table.columns,
            targets or None,
            form=options.form or None,
            by=by or None,
            constraints=options.constraint or None,
            ranges={name.strip(): interval(name, text) for name, text in ranges} or None,
            time=options.time,
            order=options.order,
            inputs=inputs or None,
            functions=functions,
            weights=options.weights,
            sigma=sigma,
            loss=options.loss,
            outliers=not options.no_outliers,
            start=start or None,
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
    result.message = table.in_lines(result.message)
    if outliers := getattr(result, "outliers", None):
        note(f"the outliers are on lines {listed([str(table.lines[row]) for row in outliers])} of {table.source}")
    if options.json:
        gaps = len(getattr(result, "rows_left_out", ()))
        print_json(result.to_dict() | {"rows": len(table.lines) - gaps, "rows_left_out": table.rows_left_out + gaps})
    elif options.out != "-":
        print(result)
        if options.latex:
            print(result.latex())
        if options.front:
            print(result.front)
    if options.plot:
        result.plot(options.plot)
    if options.out:
        _write_predictions(result, new.columns, options.out)
    return ExitCode.OK
