"""The options of `symnet eval`."""

from symnet.cli.options.common import Commands, add_command, add_data, add_formula


def declare(commands: Commands) -> None:
    parser = add_command(
        commands,
        "eval",
        "compute a formula at one point, or for each row of a table",
        "symnet eval 'a+b/c*sqrt(d)-e+f^2' a=1 b=-6 c=4 d=9 e=2 f=-7",
        "symnet eval '-x^2*sin(t)' x=3 t=pi/4 --grad",
        "symnet eval 'x/y' x=6+-0.03 y=2+-1%",
        "symnet eval 'sqrt(z)' z=-3+4j --domain complex",
        "symnet eval 'energy = m*g*h' g=9.81 --data drops.xlsx --out energies.csv",
        "cat drops.csv | symnet eval 'sqrt(2*g*h)' g=9.81",
    )
    add_formula(parser, "NAME=VALUE", "a value, VALUE+-ERROR or +-COLUMN; the others come from the table")
    parser.add_argument("--grad", action="store_true", help="add the partial derivatives")
    parser.add_argument("--method", choices=("linear", "sampling"), help="how errors propagate (default: linear)")
    parser.add_argument("--correlation", action="append", default=[], metavar="A,B=R", help="correlate two errors")
    parser.add_argument("--out", metavar="FILE", help="write here, all or nothing, instead of to standard output")
    add_data(parser)
