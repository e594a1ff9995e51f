"""The options of `symnet fit`."""

from symnet.cli.options.common import Commands, add_command, add_data, add_formula, integer


def declare(commands: Commands) -> None:
    parser = add_command(
        commands,
        "fit",
        "fit a formula's parameters to a table, or repair its signs, exponents and factors",
        "symnet fit 'a*exp(-k*t)' k=0.1 --data decay.csv --target y",
        "cat decay.csv | symnet fit 'y = 2.0*exp(-0.1*t)'",
        "symnet fit 'force = m1*m2/r' --data pairs.csv --repair",
    )
    add_formula(parser, "NAME=START", "a parameter's first guess; any other name with no column starts at 1")
    parser.add_argument("--target", metavar="HEADING", help="the column to match; or write 'HEADING = FORMULA'")
    parser.add_argument(
        "--fix", action="append", default=[], metavar="NAME=VALUE", help="a constant that is not to be fitted"
    )
    parser.add_argument(
        "--floats", action="store_true", help="fit numbers such as 2.0 too (the default if no parameter is named)"
    )
    parser.add_argument(
        "--bound",
        action="append",
        default=[],
        metavar="NAME=LOW:HIGH",
        help="a parameter's limits, such as k=0:5 or k=0:",
    )
    parser.add_argument("--weights", metavar="HEADING", help="a column of weights, one over each row's variance")
    parser.add_argument(
        "--loss",
        default="linear",
        choices=["linear", "huber", "soft_l1", "cauchy"],
        help="all but the first resist outliers",
    )
    parser.add_argument("--starts", type=integer, default=1, metavar="N", help="how many first guesses to try")
    parser.add_argument("--repair", action="store_true", help="find the fewest changes that explain the data")
    parser.add_argument("--tolerance", metavar="ERROR", help="with --repair, a relative error that does not count")
    parser.add_argument("--plot", metavar="FILE", help="save a picture of the fit and its residuals")
    add_data(parser)
