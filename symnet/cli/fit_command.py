"""`symnet fit`: fit a formula to a table."""

import re
import warnings
from argparse import Namespace

import symnet
from symnet.cli.exit_codes import ExitCode
from symnet.cli.options import REPEATED, Commands, add_command, add_data, add_formula, integer
from symnet.cli.printing import note
from symnet.errors import SymnetValueError

# The library's advice, in the words of this command.
_REWORDINGS = {
    r"or to hold it at one value, give fixed=\{'(.*?)': value\}": r"or to hold it at one value, give --fix \1=NUMBER",
    r"\b(shared|by|x_sigma) (names|needs|must|is weighed)": r"--\1 \2",
    r"Give (by|sigma) too": r"Give --\1 too",
    r"sigma and weights": "--sigma and --weights",
    r"(Use|as) sigma\b": r"\1 --sigma",
    r'loss="(\w+)"': r"--loss \1",
    r"trials in trials": "trials in --trials",
    r"give start=\{'(.*?)': None\}": r"give \1=auto",
    r"name their column in subject\..*": "name their column in --subject",
    r"without into, (.*)\. For any other model.*": r"with --doses, \1",
    r", or give Doses a table.*": "",
    r"as the time of Doses": "as --time",
    r"Give its components in a dict.*": "Leave out --components",
    r"Give x$": "Give --x",
    r"must be a dict by input here": "must be NAME=HEADING here",
    r'Use method="linear"': "Leave out --profile",
    r"--x_sigma": "--x-sigma",
}


def declare(commands: Commands) -> None:
    parser = add_command(
        commands,
        "fit",
        "fit a formula's parameters to a table, or repair the formula itself",
        "symnet fit 'y = a*exp(-k*t) + c' --data decay.csv --sigma dy --derive 'half_life = log(2)/k'",
        "symnet fit 'y = a*exp(-k*t)' --data runs.csv --by run --shared k --plot runs.png",
        "symnet fit 'A = a*exp(-k*t); B = a*(1 - exp(-k*t))' --data species.csv --sigma 's*y'",
        "symnet fit 'DV = AMT/V*exp(-k*TIME)' --data drug.csv --doses AMT --subject ID --plot drug.png",
        "cat decay.csv | symnet fit 'y = 2.0*exp(-0.1*t)'",
        "symnet fit 'force = m1*m2/r' --data pairs.csv --repair",
    )
    add_formula(parser, "NAME=START", "a parameter's first guess, or auto; a name with no column needs none")
    parser.add_argument("--target", metavar="HEADING", help="the column to match; or write 'HEADING = FORMULA'")
    parser.add_argument("--output", metavar="HEADING", help="in a long table, the column that names what was measured")
    parser.add_argument("--imaginary", metavar="HEADING", help="the imaginary part of a complex target")

    group = parser.add_argument_group("parameters")
    group.add_argument("--fix", **REPEATED, metavar="NAME=VALUE", help="a constant that is not to be fitted")
    group.add_argument("--bound", **REPEATED, metavar="NAME=LOW:HIGH", help="limits, such as k=0:5 or k=0:")
    group.add_argument("--constraint", **REPEATED, metavar="INEQUALITY", help="between parameters, such as 'c2 > c1'")
    group.add_argument("--prior", **REPEATED, metavar="NAME=MEAN+-SD", help="a normal prior; NAME may be a formula")
    group.add_argument("--floats", action="store_true", help="fit numbers such as 2.0 too (the default with no name)")
    group.add_argument("--starts", type=integer, default=1, metavar="N", help="how many first guesses to try")
    group.add_argument("--by", **REPEATED, metavar="HEADING", help="a separate fit for each label in this column")
    group.add_argument("--shared", **REPEATED, metavar="NAMES", help="parameters common to all groups, such as k,c")

    group = parser.add_argument_group("noise")
    group.add_argument(
        "--sigma", metavar="HEADING", help="the target's standard deviations: a column, a number or a formula"
    )
    group.add_argument("--x-sigma", **REPEATED, metavar="[NAME=]HEADING", help="the same for an input")
    group.add_argument("--weights", metavar="HEADING", help="relative weights, one over each row's variance")
    group.add_argument(
        "--loss",
        default="linear",
        choices=["linear", "poisson", "negative_binomial", "binomial", "huber", "soft_l1", "cauchy"],
        help="the first is least squares, the next three are for counts, and the last three resist outliers",
    )
    group.add_argument("--trials", metavar="HEADING", help="with --loss binomial: a column or a number")
    group.add_argument("--covariance", metavar="FILE", help="the target's covariance matrix, with no headings")

    group = parser.add_argument_group("doses")
    group.add_argument("--doses", metavar="HEADING", help="the amounts; the formula is the response to one dose")
    group.add_argument("--subject", metavar="HEADING", help="whose dose or measurement a row is; default: --by")
    group.add_argument("--time", metavar="NAME", help="the formula's time, if it has several inputs")

    group = parser.add_argument_group("results")
    group.add_argument("--derive", **REPEATED, metavar="NAME=FORMULA", help="a quantity to report with its error")
    group.add_argument("--compare", **REPEATED, metavar="FORMULA", help="another formula to fit, and to compare with")
    group.add_argument("--level", metavar="P", help="of intervals and bands; default: 0.95")
    group.add_argument("--profile", action="store_true", help="intervals by profile likelihood")
    group.add_argument("--out", metavar="FILE", help="a CSV table: the curve and its bands, or a row for each group")
    group.add_argument("--plot", metavar="FILE", help="save a picture of the fit and its residuals")
    group.add_argument("--log", choices=["x", "y", "xy"], help="the picture's logarithmic axes")
    group.add_argument("--x", metavar="NAME", help="the input along the picture's horizontal axis")
    group.add_argument("--panels", action="store_true", help="a panel for each group or curve, in place of a colour")
    group.add_argument("--components", action="store_true", help="draw the terms of a sum too")

    group = parser.add_argument_group("repair")
    group.add_argument("--repair", action="store_true", help="find the fewest changes that explain the data")
    group.add_argument("--tolerance", metavar="ERROR", help="with --repair, a relative error that does not count")
    add_data(parser)


def _reworded(message: str) -> str:
    for pattern, replacement in _REWORDINGS.items():
        message = re.sub(pattern, replacement, message)
    return message


def run(options: Namespace) -> ExitCode:
    from symnet.cli import fit_repair
    from symnet.cli.fit_job import FitJob
    from symnet.cli.fit_output import Printer

    if options.repair:
        return fit_repair.run(options)
    if options.tolerance:
        raise SymnetValueError("--tolerance is for --repair. Add that, or leave this out")
    printer, job = Printer(options), FitJob(options)
    try:
        with job.table.naming_lines(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "the weights|.* is fitted as a parameter")
            results = {text.strip(): job.fit(text) for text in job.texts}
            result = next(iter(results.values()))
            if not result.params:
                note("nothing to fit, so this is the formula's own loss. Name a parameter, or write 2 as 2.0")
            printer.show(result, job, symnet.compare(results) if options.compare else None)
    except symnet.SymnetError as error:
        raise type(error)(_reworded(str(error))) from error
    return ExitCode.OK if result.converged else ExitCode.FAILED
