"""Fine-tune a pretrained ResNet-18 on handwritten digits in two stages, and resume wherever it was stopped.

    python fine_tune_resnet18.py FOLDER    trains, or goes on from the checkpoints in that folder
    python fine_tune_resnet18.py           trains twice, kills one run in each stage, and compares the results

It needs `pip install huggingface_hub scikit-learn`, and downloads `timm/resnet18.a1_in1k`.
"""

import random
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from resnet18 import Block, ResNet18

import graphser

STEPS = 60
SECOND_STAGE = 30  # the step from which the upper half of the body trains too
STEPS_PER_CHECKPOINT = 10
HELD_OUT = 300  # images


def digits() -> tuple[torch.Tensor, torch.Tensor]:
    from sklearn.datasets import load_digits

    data = load_digits()
    images = torch.tensor(data.images, dtype=torch.float32)[:, None] / 8 - 1
    return F.interpolate(images, size=32, mode="bilinear").expand(-1, 3, -1, -1), torch.tensor(data.target)


def start() -> dict:
    """Build the model with a new head, give it the published weights, and freeze all but the head."""
    from huggingface_hub import hf_hub_download

    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(0)
    model = ResNet18(classes=10)
    print(
        graphser.load_into(model, hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"), strict=False)
    )
    graphser.apply(model, freeze=True, unlock="fc")
    return {"model": model, "optimizer": torch.optim.Adam(model.fc.parameters(), lr=3e-3), "step": 0}


def train(folder: str) -> None:
    images, labels = digits()
    checkpoints = graphser.Checkpoints(folder, keep=2, monitor="accuracy", mode="max")
    run = checkpoints.resume(trust=[ResNet18, Block]) or start()
    model, optimizer = run["model"], run["optimizer"]
    print(f"Starting at step {run['step']}", flush=True)
    while run["step"] < STEPS:
        if run["step"] == SECOND_STAGE:
            # These weights join the optimizer. The batches are too small for batch norms to learn from.
            graphser.apply(run, unlock=["model.layer3", "model.layer4"], batchnorm="predict")
            optimizer.param_groups[0]["lr"] = 2e-4
        batch = torch.randint(HELD_OUT, len(images), (32,))
        optimizer.zero_grad()
        F.cross_entropy(model.train()(images[batch]), labels[batch]).backward()
        optimizer.step()
        run["step"] += 1
        if run["step"] % STEPS_PER_CHECKPOINT == 0:
            with torch.no_grad():
                guesses = model.eval()(images[:HELD_OUT]).argmax(1)
            accuracy = (guesses == labels[:HELD_OUT]).float().mean()
            checkpoints.save(run, run["step"], {"accuracy": accuracy})
            print(f"Step {run['step']}: held-out accuracy {accuracy:.1%}", flush=True)


def run_in_process(folder: Path, kill_after: int | None = None) -> None:
    with subprocess.Popen([sys.executable, __file__, folder], stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout:
            print(line, end="")
            if line.startswith(f"Step {kill_after}:"):
                process.kill()
                print("Killed")
                return
    if process.returncode:
        sys.exit(process.returncode)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        calm, troubled = Path(folder, "calm"), Path(folder, "troubled")
        run_in_process(calm)
        for kill_after in (20, 40, None):
            run_in_process(troubled, kill_after)
        differences = graphser.diff(graphser.Checkpoints(calm).latest, graphser.Checkpoints(troubled).latest)
        print("Model, optimizer and random generators are equal in both runs:", not differences)
        if differences:
            sys.exit(str(differences))


if __name__ == "__main__":
    train(sys.argv[1]) if sys.argv[1:] else main()
