"""graphser beside torch.save, pickle and safetensors: `files.py [SECTION …] [--plot FILE]`."""

import argparse
import ctypes
import gc
import multiprocessing
import os
import pickle
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import models
import peak_memory
import safetensors.torch
import torch
from timing import Timing, race

import graphser

MB = 1e6
PLOTTED = "Load 495 MB", "Save 495 MB", "Load 10,001 modules", "Save 10,001 modules"
results: dict[str, dict[str, Timing]] = {}


def report(title, timings):
    """Print each rival's time, and how many times as long it takes as the first."""
    results[title] = timings
    print(f"\n{title}")
    first = next(iter(timings.values())).median
    for name, timing in timings.items():
        print(f"  {name:<32}{timing!s:<36}{timing.median / first:6.2f}x", flush=True)


def touched(model):
    """A load counts until every page of the weights has been read."""
    for tensor in model.parameters():
        tensor.detach().view(-1)[::1024].sum()
    return model


def fresh_memory():
    """Return freed memory to the system, so that each load has to page its memory in, as a real one does."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)


def from_safetensors(path, backend):
    with torch.device("meta"):
        model = models.large()
    model.load_state_dict(safetensors.torch.load_file(path, backend=backend), assign=True)
    return model


def raw_read(path):
    buffer = torch.empty(path.stat().st_size, dtype=torch.uint8).numpy()
    with open(path, "rb", buffering=0) as file:
        file.readinto(buffer)
    return buffer


def raw_write(arrays, path):
    with open(path, "wb", buffering=0) as file:
        for array in arrays:
            file.write(array)


def synced(path):
    with open(path, "rb") as file:
        os.fsync(file.fileno())


def clean_slate(path):
    """No rival pays for deleting or flushing the file of the one before."""
    path.unlink(missing_ok=True)
    os.sync()
    gc.collect()


def write_large(folder):
    model = models.large()
    graphser.save(model, folder / "large.gser")
    torch.save(model, folder / "large.pt")
    safetensors.torch.save_file(model.state_dict(), folder / "large.safetensors")
    os.sync()


def load(folder):
    gser, pt, plain = folder / "large.gser", folder / "large.pt", folder / "large.safetensors"
    owned = {
        "graphser": lambda: touched(graphser.load(gser)),
        "torch.load": lambda: touched(torch.load(pt, weights_only=False)),
        "safetensors": lambda: touched(from_safetensors(plain, "pread")),
        "raw read": lambda: raw_read(plain),
    }
    report("Load 495 MB", race(owned, 15, fresh_memory, apart=True))
    mapped = {
        "graphser": lambda: touched(graphser.load(gser, mmap=True)),
        "torch.load": lambda: touched(torch.load(pt, weights_only=False, mmap=True)),
        "safetensors": lambda: touched(from_safetensors(plain, "mmap")),
    }
    report("Map 495 MB", race(mapped, 15, apart=True))
    report("Load 495 MB, all in one process that keeps its freed memory", race(owned, 15))


def save(folder):
    model, path = models.large(), folder / "target"
    arrays = [p.detach().numpy() for p in model.parameters()]

    unsynced = {
        "graphser": lambda: graphser.save(model, path, durable=False),
        "torch.save": lambda: torch.save(model, path),
        "safetensors": lambda: safetensors.torch.save_file(model.state_dict(), path),
        "raw write": lambda: raw_write(arrays, path),
    }
    report("Save 495 MB", race(unsynced, 11, partial(clean_slate, path)))
    durable = {
        "graphser": lambda: graphser.save(model, path),
        "torch.save": lambda: (torch.save(model, path), synced(path)),
        "raw write": lambda: (raw_write(arrays, path), synced(path)),
    }
    report("Save 495 MB and flush to disk", race(durable, 5, partial(clean_slate, path)))


def wide(folder):
    model, gser, pt = models.wide(), folder / "wide.gser", folder / "wide.pt"
    saves = {"graphser": lambda: graphser.save(model, gser), "torch.save": lambda: torch.save(model, pt)}
    report("Save 10,001 modules", race(saves, 7))
    loads = {
        "graphser": lambda: graphser.load(gser),
        "torch.load": lambda: torch.load(pt, weights_only=False),
    }
    report("Load 10,001 modules", race(loads, 7))
    ours, theirs = gser.stat().st_size, pt.stat().st_size
    print(f"  file: {ours / MB:.2f} MB beside {theirs / MB:.2f} MB, {ours / theirs:.2f} of the size")


def small(folder):
    kernel = models.small()
    ours, theirs = graphser.dumps(kernel), pickle.dumps(kernel)
    dumps = {"graphser": lambda: graphser.dumps(kernel), "pickle": lambda: pickle.dumps(kernel)}
    report("Dump a kernel", race(dumps, 1001, lambda: None))
    loads = {"graphser": lambda: graphser.loads(ours), "pickle": lambda: pickle.loads(theirs)}
    report("Load a kernel", race(loads, 1001, lambda: None))


def scaling(folder):
    """A raw write and read of the same bytes shows how the machine itself scales."""
    sizes = {
        "bytes": [torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(n))) for n in (3, 30)],
        "nodes": [models.wide(250), models.wide(2500)],
    }
    for what, pair in sizes.items():
        saves, loads = {}, {}
        for name, model in zip(("once", "ten times"), pair):
            path = folder / name
            graphser.save(model, path, durable=False)
            saves[name] = partial(graphser.save, model, folder / "target", durable=False)
            loads[name] = partial(graphser.load, path)
            if what == "bytes":
                arrays = [p.detach().numpy() for p in model.parameters()]
                saves[f"{name}, raw write"] = partial(raw_write, arrays, folder / "target")
                loads[f"{name}, raw read"] = partial(raw_read, path)
        report(f"Save ten times the {what}", race(saves, 9, partial(clean_slate, folder / "target")))
        report(f"Load ten times the {what}", race(loads, 9, fresh_memory))


def python(*args):
    return subprocess.run(
        [sys.executable, *map(str, args)], check=True, capture_output=True, text=True
    ).stdout


def inspect(folder):
    rivals = {
        "graphser inspect": lambda: python("-m", "graphser", "inspect", folder / "large.gser"),
        "import torch": lambda: python("-c", "import torch"),
    }
    report("Look at the large file, in a new process", race(rivals, 5))


def memory(folder):
    with graphser.GraphManager():
        graphser.save(models.Large(), folder / "recorded.gser")
    print("\nPeak memory beyond what the process held, for the large model")
    for task in peak_memory.TASKS:
        rise, loaded = map(int, python(peak_memory.__file__, task, folder).split())
        print(
            f"  {task:<32}{rise / MB:7.0f} MB" + (f" for {loaded / MB:.0f} MB of tensors" if loaded else "")
        )


SECTIONS = {section.__name__: section for section in (load, save, wide, small, scaling, inspect, memory)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"some of {', '.join(SECTIONS)}; all by default")
    parser.add_argument("--plot", help="draw the results into this file")
    args = parser.parse_args()
    chosen = args.sections or list(SECTIONS)
    print(f"torch {torch.__version__}, safetensors {safetensors.__version__}, {os.cpu_count()} cores")
    print("Medians with their quartiles, and each time as a multiple of the first")
    with tempfile.TemporaryDirectory() as name:
        if {"load", "inspect", "memory"} & {*chosen}:
            writer = multiprocessing.Process(
                target=write_large, args=[Path(name)]
            )  # so this heap stays fresh
            writer.start()
            writer.join()
        for section in chosen:
            SECTIONS[section](Path(name))
    if args.plot:
        from chart import draw

        draw({title: results[title] for title in PLOTTED if title in results}, args.plot)


if __name__ == "__main__":
    main()
