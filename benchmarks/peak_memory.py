"""The peak memory of one save or load, in a process of its own: `peak_memory.py TASK FOLDER`. Linux only."""

import re
import sys
from pathlib import Path

import models
import safetensors.torch
import torch

import graphser

TASKS = {
    "save, graphser": lambda model, folder: graphser.save(model, folder / "peak"),
    "save, torch": lambda model, folder: torch.save(model, folder / "peak"),
    "save, safetensors": lambda model, folder: safetensors.torch.save_model(model, folder / "peak"),
    "load, graphser": lambda _, folder: graphser.load(folder / "large.gser"),
    "load, graphser, recorded": lambda _, folder: graphser.load(
        folder / "recorded.gser", trust=[models.Large]
    ),
    "load, graphser, float16": lambda _, folder: graphser.load(folder / "large.gser", dtype=torch.float16),
    "load, torch": lambda _, folder: torch.load(folder / "large.pt", weights_only=False),
}


def status(field: str) -> int:
    return int(re.findall(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[0]) * 1024


def main(task: str, folder: str) -> None:
    """Print how far the peak rose above what the process held before, and the size of what was loaded."""
    model = models.large() if task.startswith("save") else None
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = status("VmRSS")
    loaded = TASKS[task](model, Path(folder))
    print(status("VmHWM") - before, sum(p.nbytes for p in loaded.parameters()) if loaded else 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
