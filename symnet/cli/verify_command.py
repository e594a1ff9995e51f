"""`symnet verify`: check a compiled formula against SymPy, and exit with the verdict."""

from argparse import Namespace

import symnet
from symnet.cli.exit_codes import ExitCode
from symnet.cli.formula import assigned, compile_formula, interval, variables
from symnet.cli.printing import print_json

DEFAULT_RANGE = "-10:10"


def run(options: Namespace) -> ExitCode:
    net = compile_formula(options)
    texts = assigned(options.assignments, variables(net))
    report = symnet.verify(net, {name: interval(name, texts.get(name, DEFAULT_RANGE)) for name in variables(net)})
    if options.json:
        print_json(report.to_dict())
    else:
        print(report)
    if options.plot:
        report.plot(options.plot)
    return ExitCode.OK if report.ok else ExitCode.FAILED
