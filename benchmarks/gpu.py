"""Loads to a GPU and saves from it, beside torch and safetensors, each as the first call of a new process.

The file is not named cuda.py, because that would hide the package `cuda`, which torch imports.
"""

import argparse
import os
import tempfile
from pathlib import Path

import torch
from first_calls import Rival, race_first_calls, run
from timing import print_timings

MODEL = "models.large()"


def loads(device: str) -> dict[str, str]:
    return {
        "graphser": f"import graphser; loaded = graphser.load('model.gser', device={device!r})",
        "torch.load": f"loaded = torch.load('model.pt', map_location={device!r}, weights_only=False)",
        "safetensors": "import safetensors.torch; "
        f"loaded = safetensors.torch.load_file('model.safetensors', device={device!r})",
    }


SAVES = {
    "graphser": "graphser.save(model, 'model.gser', durable=False)",
    "torch.save": "torch.save(model, 'model.pt')",
    "safetensors": "safetensors.torch.save_file(model.state_dict(), 'model.safetensors')",
}
PAUSE = {"graphser, save_async": "graphser.save_async(model, 'background.gser', durable=False)"}


def on_device(works: dict[str, str], device: str, setup: str) -> dict[str, Rival]:
    """Make rivals that start with the device running and idle, and are timed until it is idle again."""
    wait = f"torch.get_device_module({device!r}).synchronize({device!r})"
    ready = f"torch.ones(1).to({device!r})\n{setup}\n{wait}"
    return {name: Rival(f"{work}\n{wait}", ready) for name, work in works.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--rounds", type=int, default=5, help="at least 2")
    args = parser.parse_args()
    if not torch.get_device_module(args.device).is_available():
        parser.error(f"This torch has no device {args.device!r}.")

    build = f"import graphser, safetensors.torch; model = {MODEL}.to({args.device!r})"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_all = "\n".join([*SAVES.values(), "graphser.load('model.gser')"])  # also compiles the modules
        run(Rival(write_all, build), folder)
        races = {
            "Load, from the page cache": on_device(loads(args.device), args.device, ""),
            "Save, over the last one": on_device(SAVES | PAUSE, args.device, build),
        }
        for title, rivals in races.items():
            print_timings(title, race_first_calls(rivals, folder, args.rounds, before=os.sync))


if __name__ == "__main__":
    main()
