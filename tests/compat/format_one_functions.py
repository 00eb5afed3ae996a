"""What fixtures/format-1/functions.sqlite holds. It names these lambdas, so do not edit them.

Release 1 wrote it once, under Python 3.11, by running this module.
"""

from pathlib import Path

import torch
from torch import nn

import graphser

PATH = Path(__file__).parent / "fixtures" / "format-1" / "functions.sqlite"


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def shifted(up=True):
    return Apply((lambda x: x * 2 + 1) if up else (lambda x: x * 2 - 1))


def sliced():
    return Apply(lambda x: x[:, -1:].view(-1, 2 * 1).clamp(min=0.5))


def in_comprehension(gain=3):
    return nn.Sequential(*[Apply(lambda x, i=i: x * gain + i) for i in range(2)])


def with_comprehension():
    return Apply(lambda x: torch.stack([x.roll(i, 0) for i in range(300)]).mean(0))


def inner_function(times=2):
    def function(x: torch.Tensor, *, scale: int = 2) -> torch.Tensor:
        """Has statements of several kinds."""
        try:
            with torch.no_grad():
                total = x[..., :2].sum()
        except (KeyError, ValueError):
            total = 0
        for i in [1, 7]:
            if i in {1, 5}:
                total += len(f"{times!r:>{scale}}")
        return x * total

    return Apply(function)


BUILDERS = [shifted, sliced, in_comprehension, with_comprehension, inner_function]

if __name__ == "__main__":
    import format_one_functions as saved  # so that the file does not name __main__

    with graphser.Repository(PATH) as repository:
        for build in saved.BUILDERS:
            repository.add(build(), tags=[build.__name__])
