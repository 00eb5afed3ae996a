"""ResNet-18 inference with its batch norms folded, against the same model in evaluation mode."""

import sys
import timeit
from functools import partial
from pathlib import Path

import torch

import graphser

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from resnet18 import ResNet18  # noqa: E402


@torch.no_grad()
def main() -> None:
    model = ResNet18().eval()
    folded = graphser.rebuild(model, batchnorm="fold", example_inputs=(torch.randn(2, 3, 64, 64),))
    for batch in (1, 8):
        x = torch.randn(batch, 3, 224, 224)
        rounds = [[timeit.timeit(partial(m, x), number=1) for m in (model, folded)] for _ in range(10)]
        before, after = map(min, zip(*rounds))
        print(f"Batch {batch}: {before * 1e3:.1f} ms, folded {after * 1e3:.1f} ms ({before / after:.2f}x)")


if __name__ == "__main__":
    main()
