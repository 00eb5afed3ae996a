"""How long training stands still for a save of the large model. The aim is at most half of `torch.save`."""

import gc
import tempfile
import time
from pathlib import Path

import models
import torch
from timing import race

import graphser


def main(rounds=7):
    model, pending = models.large(), []
    graphser.dumps(torch.nn.Linear(1, 1))  # graphser's own imports
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model"

        def settle():
            """No rival runs beside a background write, or pays for deleting the file before."""
            while pending:
                pending.pop().result()
            path.unlink(missing_ok=True)
            gc.collect()

        rivals = {
            "torch.save": lambda: torch.save(model, path),
            "save, durable=False": lambda: graphser.save(model, path, durable=False),
            "save_async, the pause": lambda: pending.append(graphser.save_async(model, path)),
            "save_async, until on disk": lambda: graphser.save_async(model, path).result(),
        }
        start = time.perf_counter()
        pending.append(graphser.save_async(model, path))
        first = time.perf_counter() - start
        timings = race(rivals, rounds, settle)
        torch.testing.assert_close(graphser.load(path).state_dict(), model.state_dict(), rtol=0, atol=0)
    for name, timing in timings.items():
        print(f"{name:<28}{timing!s:<36}{timing.median / timings['torch.save'].median:6.2f}x")
    ratio = first / timings["torch.save"].median
    print(f"The first pause, with no memory to use again, measured once: {first * 1e3:.0f} ms, {ratio:.2f}x")


if __name__ == "__main__":
    main()
