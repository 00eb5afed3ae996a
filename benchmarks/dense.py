"""Every 26x26 window of a 129x129 image: one dense pass, against batches of patches."""

import timeit

import torch
from torch import nn

import graphser

WINDOW, SIZE = 26, 129


@torch.no_grad()
def main() -> None:
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 32, 3), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32 * 3 * 3, 10)),
    ).eval()
    dense = graphser.rebuild(model, dense=True, example_inputs=(torch.randn(1, 1, WINDOW, WINDOW),))
    image = torch.randn(1, 1, SIZE, SIZE)

    def sliding() -> torch.Tensor:
        rows = image[0, 0].unfold(0, WINDOW, 1).unfold(1, WINDOW, 1)
        return torch.stack([model(row[:, None]) for row in rows]).permute(2, 0, 1)[None]

    torch.testing.assert_close(dense(image), sliding())
    slow = min(timeit.repeat(sliding, number=1, repeat=3))
    fast = min(timeit.repeat(lambda: dense(image), number=1, repeat=20))
    print(f"Patches by row: {slow * 1e3:.0f} ms, dense {fast * 1e3:.1f} ms, {slow / fast:.0f}x as fast")


if __name__ == "__main__":
    main()
