"""`symnet verify`: check a compiled formula against SymPy, and exit with the verdict."""

from argparse import Namespace

import symnet
from symnet.cli.exit_codes import ExitCode
from symnet.cli.formula import assigned, compile_formula, real_number, variables
from symnet.cli.printing import print_json
from symnet.errors import SymnetValueError

DEFAULT_RANGE = "-10:10"


def run(options: Namespace) -> ExitCode:
    net = compile_formula(options)
    texts = assigned(options.assignments, variables(net))
    report = symnet.verify(net, {name: _range(name, texts.get(name, DEFAULT_RANGE)) for name in variables(net)})
    if options.json:
        print_json(report.to_dict())
    else:
        print(report)
    if options.plot:
        report.plot(options.plot)
    return ExitCode.OK if report.ok else ExitCode.FAILED


def _range(name: str, text: str) -> tuple[float, float]:
    """LOW:HIGH or LOW..HIGH; one number holds the variable there."""
    ends = text.replace("..", ":").split(":")
    if len(ends) > 2 or ("," in text and len(ends) == 1):
        raise SymnetValueError(f"{text!r} is not a range. Write {name}=LOW:HIGH, such as {name}={DEFAULT_RANGE}")
    return real_number(ends[0], f"the low end of {name}"), real_number(ends[-1], f"the high end of {name}")
