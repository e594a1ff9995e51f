"""The options of `symnet draw`."""

from symnet.cli.options.common import Commands, add_command, add_formula


def declare(commands: Commands) -> None:
    parser = add_command(
        commands,
        "draw",
        "draw a formula's graph of units",
        "symnet draw 'a+b/c*sqrt(d)-e+f^2' --out graph.svg",
    )
    add_formula(parser)
    parser.add_argument("--out", required=True, metavar="FILE", help="a name that ends in .svg, .png or .dot")
