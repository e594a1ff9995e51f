"""Does the user's loss help `distill` to find a rate law from a small network that was trained on noisy measurements?

    python -m benchmarks.distill_hybrid

The first seven laws were used while the tuning was written.
"""

import time
from functools import partial
from unittest.mock import patch

import torch
from torch import Tensor, nn

import symnet
from benchmarks.discovery.judge import is_recovered
from benchmarks.discovery.laws import Law, Range
from symnet.regression import api
from symnet.regression.running import Budget
from symnet.reporting.text import short

_ROWS, _NOISE, _SECONDS, _TUNED_ON = 300, 0.03, 10.0, 7
_LAWS = """S/(0.8 + 0.5*S + 0.2*S**2); 2.2*S/(1.3 + S); 1.6*S**2/(3.3 + S**2); 1.8*(1 - exp(-0.7*S)); 1.9*S*exp(-0.6*S);
    0.7*S**0.65; 0.8*log(1 + 1.7*S); 2.4/(1 + 0.35*S**2); 0.3 + 1.4*exp(-0.8*S); 1.3*S**3/(9.5 + S**3);
    1.7*S/(1.4 + S + 0.6*I); 0.9*S*I/(1 + 0.45*S); 1.2*S/((0.7 + S)*(1 + 0.55*I)); 0.6*S*exp(-0.35*I)"""


def trial(text: str, seed: int) -> list[bool]:
    """Whether the law comes back from the network alone, and with the loss."""
    law = Law(text, text, {name: Range(0.3, 6) for name in "SI" if name in text})
    data, measured = law.table(noise=_NOISE, rows=_ROWS)
    x, y = torch.stack([torch.tensor(each) for each in data.values()], 1).float(), torch.tensor(measured[:, None])

    def loss(net: nn.Module) -> Tensor:
        return (net(x) / y).log().square().mean()

    torch.manual_seed(seed)
    network = nn.Sequential(nn.Linear(len(data), 8), nn.Tanh(), nn.Linear(8, 1), nn.Softplus())
    optimiser = torch.optim.Adam(network.parameters(), 0.03)
    for _ in range(400):
        optimiser.zero_grad()
        loss(network).backward()
        optimiser.step()
    found = []
    for objective in (None, loss):
        with patch.object(api, "Budget", partial(Budget, clock=time.process_time)):
            result = symnet.distill(network, x, loss=objective, names=law.symbols, max_time=_SECONDS, progress=False)
        found.append(is_recovered(law, result.expr, _NOISE))
        print(f"{text:36} {'loss' if objective else '':4} {'law' if found[-1] else '-':3} {short(result.expr, 3)}")
    return found


def main() -> None:
    trials = [trial(text.strip(), seed) for seed, text in enumerate(_LAWS.split(";"))]
    for name, part in (("tuning", trials[:_TUNED_ON]), ("apart", trials[_TUNED_ON:])):
        alone, with_loss = map(sum, zip(*part, strict=True))
        print(f"{name}: {alone} of {len(part)} laws from the network alone, and {with_loss} with the loss")


if __name__ == "__main__":
    main()
