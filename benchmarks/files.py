"""graphser beside torch.save, pickle and safetensors: `files.py [SECTION …] [--plot FILE]`. Linux only."""

import argparse
import importlib.metadata
import os
import pickle
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import models
import object_store
import peak_memory
from first_calls import Rival, race_first_calls, run
from timing import Timing, print_timings, race

import graphser

MB = 1e6
PLOTTED = "Load 495 MB", "Save 495 MB", "Load 10,001 modules", "Save 10,001 modules"
results: dict[str, dict[str, Timing]] = {}

# safetensors stores no structure, so its model is built without values and then filled.
FROM_SAFETENSORS = """
from safetensors.torch import load_file
with torch.device("meta"):
    model = models.large()
model.load_state_dict(load_file("large.safetensors", backend={backend!r}), assign=True)
touch(model)
"""
# The first use of the meta device takes far longer than the load, so this leaves the model out.
ONLY_WEIGHTS = """
from safetensors.torch import load_file
weights = load_file("large.safetensors", backend={backend!r})
for tensor in weights.values():
    tensor.view(-1)[::1024].sum()
"""
# A run has made checkpoints before, so a save is timed with its imports done.
BEFORE_SAVING = "import graphser, safetensors.torch; graphser.dumps(torch.nn.Linear(1, 1)); model = {model}"
BEFORE_LOADING = "import graphser; graphser.loads(graphser.dumps(torch.nn.Linear(1, 1)))"


def report(title, timings):
    results[title] = timings
    print_timings(title, timings)


def write_files(folder, name, model):
    """Store a model in each format, unless that is done. A first load also leaves the bytecode compiled."""
    if (folder / f"{name}.gser").exists():
        return
    work = f"""
graphser.save(model, "{name}.gser")
graphser.load("{name}.gser")
torch.save(model, "{name}.pt")
safetensors.torch.save_file(model.state_dict(), "{name}.safetensors")
"""
    run(Rival(work, BEFORE_SAVING.format(model=model)), folder)
    os.sync()


def graphser_load(name, options=""):
    return Rival(f"import graphser; touch(graphser.load('{name}.gser', {options}))")


def torch_load(name, options=""):
    return Rival(f"touch(torch.load('{name}.pt', weights_only=False, {options}))")


def small(folder):
    write_files(folder, "block", "models.wide(1)[0]")
    rivals = {"graphser": graphser_load("block"), "torch.load": torch_load("block")}
    report("Load three small layers", race_first_calls(rivals, folder))


def load(folder):
    write_files(folder, "large", "models.large()")
    read = {
        "graphser": graphser_load("large"),
        "torch.load": torch_load("large"),
        "safetensors": Rival(FROM_SAFETENSORS.format(backend="pread")),
        "safetensors, weights only": Rival(ONLY_WEIGHTS.format(backend="pread")),
    }
    report("Load 495 MB", race_first_calls(read, folder))
    report("Load 495 MB from the disk", race_first_calls(read, folder, before=partial(evict, folder)))


def evict(folder):
    """Take the folder's files out of the page cache."""
    for path in folder.glob("*.*"):
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def mapped(folder):
    write_files(folder, "large", "models.large()")
    rivals = {
        "graphser": graphser_load("large", "mmap=True"),
        "graphser, verified": graphser_load("large", "mmap=True, verify=True"),
        "torch.load": torch_load("large", "mmap=True"),
        "safetensors": Rival(FROM_SAFETENSORS.format(backend="mmap")),
        "safetensors, weights only": Rival(ONLY_WEIGHTS.format(backend="mmap")),
    }
    report("Map 495 MB", race_first_calls(rivals, folder))


def save(folder):
    """Each save replaces the file of the one before, as in training."""
    write_files(folder, "large", "models.large()")
    setup = BEFORE_SAVING.format(model="models.large()")
    unflushed = {
        "graphser": Rival("graphser.save(model, 'large.gser', durable=False)", setup),
        "torch.save": Rival("torch.save(model, 'large.pt')", setup),
        "safetensors": Rival("safetensors.torch.save_file(model.state_dict(), 'large.safetensors')", setup),
    }
    report("Save 495 MB", race_first_calls(unflushed, folder, before=os.sync))
    flushed = {
        "graphser": Rival("graphser.save(model, 'large.gser')", setup),
        "torch.save": Rival(
            "torch.save(model, 'large.pt'); os.fsync(os.open('large.pt', os.O_RDONLY))", setup
        ),
    }
    report("Save 495 MB and flush to disk", race_first_calls(flushed, folder, before=os.sync))


def remote(folder):
    write_files(folder, "large", "models.large()")
    with object_store.serving(folder / "large.gser") as url:
        rivals = {
            "graphser": Rival(f"import graphser; touch(graphser.load({url!r}))"),
            "one plain download": Rival(f"from urllib.request import urlopen; urlopen({url!r}).read()"),
        }
        report("Load 495 MB from an object store", race_first_calls(rivals, folder, rounds=3))


def wide(folder):
    write_files(folder, "wide", "models.wide()")
    setup = BEFORE_SAVING.format(model="models.wide()")
    saves = {
        "graphser": Rival("graphser.save(model, 'wide.gser')", setup),
        "torch.save": Rival("torch.save(model, 'wide.pt')", setup),
    }
    report("Save 10,001 modules", race_first_calls(saves, folder))
    loads = {
        "graphser": Rival("import graphser; model = graphser.load('wide.gser')"),
        "torch.load": Rival("model = torch.load('wide.pt', weights_only=False)"),
    }
    report("Load 10,001 modules", race_first_calls(loads, folder))
    ours = (folder / "wide.gser").stat().st_size
    theirs = (folder / "wide.pt").stat().st_size
    print(f"  file: {ours / MB:.2f} MB beside {theirs / MB:.2f} MB, {ours / theirs:.2f} of the size")


def gpt2(folder):
    """The published GPT-2, which is downloaded once. Both rivals start with its class imported."""
    imports = "from transformers import GPT2LMHeadModel, logging; logging.disable_progress_bar()"
    trust = "trust=['transformers', 'kernels']"
    download = f"""
import graphser
model = GPT2LMHeadModel.from_pretrained("openai-community/gpt2")
model.save_pretrained("gpt2")
graphser.save(model, "gpt2.gser")
graphser.load("gpt2.gser", {trust})
"""
    run(Rival(download, imports), folder)
    os.sync()
    loads = {
        "graphser": graphser_load("gpt2", trust)._replace(setup=imports),
        "graphser, mapped": graphser_load("gpt2", f"mmap=True, {trust}")._replace(setup=imports),
        "from_pretrained": Rival("touch(GPT2LMHeadModel.from_pretrained('gpt2'))", imports),
    }
    report("Load GPT-2", race_first_calls(loads, folder))
    setup = f"{imports}\n" + BEFORE_SAVING.format(model=f"graphser.load('gpt2.gser', {trust})")
    saves = {
        "graphser": Rival("graphser.save(model, 'gpt2.gser', durable=False)", setup),
        "save_pretrained": Rival("model.save_pretrained('gpt2')", setup),
    }
    report("Save GPT-2", race_first_calls(saves, folder, before=os.sync))


def growth(folder):
    sizes = {"101 MB": 6, "1,007 MB": 60}
    saves = {}
    loads = {}
    for label, layers in sizes.items():
        setup = BEFORE_SAVING.format(model=f"models.squares({layers})")
        saves[label] = Rival(f"graphser.save(model, 'squares{layers}.gser', durable=False)", setup)
        loads[label] = Rival(f"touch(graphser.load('squares{layers}.gser'))", BEFORE_LOADING)
        run(saves[label], folder)
    report("Save ten times the bytes", race_first_calls(saves, folder, before=os.sync))
    report("Load ten times the bytes, with the imports done", race_first_calls(loads, folder))


def kernel(folder):
    """A repository or a search stores kernels by the thousand, so this alone times repeated calls."""
    model = models.small()
    ours = graphser.dumps(model)
    theirs = pickle.dumps(model)
    dumps = {"graphser": lambda: graphser.dumps(model), "pickle": lambda: pickle.dumps(model)}
    report("Dump a kernel, again and again", race(dumps, 1001, lambda: None))
    loads = {"graphser": lambda: graphser.loads(ours), "pickle": lambda: pickle.loads(theirs)}
    report("Load a kernel, again and again", race(loads, 1001, lambda: None))


def python(*args):
    command = [sys.executable, *map(str, args)]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def inspect(folder):
    write_files(folder, "large", "models.large()")
    rivals = {
        "graphser inspect": lambda: python("-m", "graphser", "inspect", folder / "large.gser"),
        "import torch": lambda: python("-c", "import torch"),
    }
    report("Look at the large file, as a whole process", race(rivals, 3))


def memory(folder):
    write_files(folder, "large", "models.large()")
    with graphser.GraphManager():
        graphser.save(models.Large(), folder / "recorded.gser")
    print("\nPeak memory beyond what the process held, for the large model")
    for task in peak_memory.TASKS:
        rise, loaded = map(int, python(peak_memory.__file__, task, folder).split())
        size = f" for {loaded / MB:.0f} MB of tensors" if loaded else ""
        print(f"  {task:<36}{rise / MB:7.0f} MB{size}")


SECTIONS = {
    section.__name__: section
    for section in (small, load, mapped, save, remote, wide, gpt2, growth, kernel, inspect, memory)
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"some of {', '.join(SECTIONS)}; all by default")
    parser.add_argument("--plot", help="draw the results into this file")
    args = parser.parse_args()
    versions = [
        f"{name} {importlib.metadata.version(name)}" for name in ("torch", "safetensors", "transformers")
    ]
    print(*versions, f"{len(os.sched_getaffinity(0))} cores", sep=", ")
    print("Medians with their quartiles, and each time as a multiple of the first")
    with tempfile.TemporaryDirectory() as folder:
        for section in args.sections or SECTIONS:
            SECTIONS[section](Path(folder))
    if args.plot:
        from chart import draw

        draw({title: results[title] for title in PLOTTED if title in results}, args.plot)


if __name__ == "__main__":
    main()
