"""What fixtures/format-2/modes.gser holds: a Network with the steps for branches on `self.training`.

The file was written once, by running this module, and is never written again.
"""

import pathlib

from format_one import filled, ramp
from torch import nn

import graphser

FILE = pathlib.Path(__file__).parent / "fixtures" / "format-2" / "modes.gser"


class Gain(nn.Module):
    def forward(self, x):
        return x * (2 if self.training else 3)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.gain = nn.Linear(4, 4), Gain()

    def forward(self, x):
        return self.gain(self.fc(x)) if self.training else self.fc(x).tanh()


if __name__ == "__main__":
    with open(FILE, "xb") as file:
        graphser.save(graphser.trace(filled(Branches()), (ramp(3, 4),)), file)
