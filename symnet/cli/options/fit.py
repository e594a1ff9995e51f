"""The options of `symnet fit`."""

from typing import Any

from symnet.cli.options.common import Commands, add_command, add_data, add_formula, integer

_REPEATED: dict[str, Any] = {"action": "append", "default": []}


def declare(commands: Commands) -> None:
    parser = add_command(
        commands,
        "fit",
        "fit a formula's parameters to a table, or repair the formula itself",
        "symnet fit 'y = a*exp(-k*t) + c' --data decay.csv --sigma dy --derive 'half_life = log(2)/k'",
        "symnet fit 'y = a*exp(-k*t)' --data runs.csv --by run --shared k --plot runs.png",
        "cat decay.csv | symnet fit 'y = 2.0*exp(-0.1*t)'",
        "symnet fit 'force = m1*m2/r' --data pairs.csv --repair",
    )
    add_formula(parser, "NAME=START", "a parameter's first guess, or auto; a name with no column needs none")
    parser.add_argument("--target", metavar="HEADING", help="the column to match; or write 'HEADING = FORMULA'")
    parser.add_argument("--imaginary", metavar="HEADING", help="the imaginary part of a complex target")

    group = parser.add_argument_group("parameters")
    group.add_argument("--fix", **_REPEATED, metavar="NAME=VALUE", help="a constant that is not to be fitted")
    group.add_argument("--bound", **_REPEATED, metavar="NAME=LOW:HIGH", help="limits, such as k=0:5 or k=0:")
    group.add_argument("--floats", action="store_true", help="fit numbers such as 2.0 too (the default with no name)")
    group.add_argument("--starts", type=integer, default=1, metavar="N", help="how many first guesses to try")
    group.add_argument("--by", **_REPEATED, metavar="HEADING", help="a separate fit for each label in this column")
    group.add_argument("--shared", **_REPEATED, metavar="NAMES", help="parameters common to all groups, such as k,c")

    group = parser.add_argument_group("noise")
    group.add_argument("--sigma", metavar="HEADING", help="the target's standard deviations: a column or a number")
    group.add_argument("--x-sigma", **_REPEATED, metavar="[NAME=]HEADING", help="the same for an input")
    group.add_argument("--weights", metavar="HEADING", help="relative weights, one over each row's variance")
    group.add_argument(
        "--loss",
        default="linear",
        choices=["linear", "poisson", "huber", "soft_l1", "cauchy"],
        help="poisson is for counts, and the last three resist outliers",
    )

    group = parser.add_argument_group("results")
    group.add_argument("--derive", **_REPEATED, metavar="NAME=FORMULA", help="a quantity to report with its error")
    group.add_argument("--level", metavar="P", help="of intervals and bands; default: 0.95")
    group.add_argument("--profile", action="store_true", help="intervals by profile likelihood")
    group.add_argument("--out", metavar="FILE", help="a CSV table: the curve and its bands, or a row for each group")
    group.add_argument("--plot", metavar="FILE", help="save a picture of the fit and its residuals")
    group.add_argument("--log", choices=["x", "y", "xy"], help="the picture's logarithmic axes")

    group = parser.add_argument_group("repair")
    group.add_argument("--repair", action="store_true", help="find the fewest changes that explain the data")
    group.add_argument("--tolerance", metavar="ERROR", help="with --repair, a relative error that does not count")
    add_data(parser)
