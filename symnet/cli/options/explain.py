"""The options of `symnet explain`."""

from symnet.cli.options.common import Commands, add_command, add_data, add_formula


def declare(commands: Commands) -> None:
    parser = add_command(
        commands,
        "explain",
        "show each step's value and error, and where NaN appears or digits cancel",
        "symnet explain 'sqrt(x+1) - sqrt(x)' x=1e15 --no-rewrite",
        "symnet explain 'log(h/m)' --data drops.csv",
    )
    add_formula(parser, "NAME=VALUE", "a variable's value; the others come from the table")
    add_data(parser)
