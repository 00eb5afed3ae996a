"""Save distilgpt2 as one file, and reload it in a new process.

It needs `pip install transformers`, and downloads `distilbert/distilgpt2`.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import graphser


def reload(path: str) -> None:
    # Where the package `kernels` is installed, transformers keeps one of its enums on the model.
    saved = graphser.load(path, trust=["transformers", "kernels._internals.layer.mode.Mode"])
    model = saved["model"]
    print("Bit-equal outputs in a new process:", torch.equal(model(saved["tokens"]).logits, saved["logits"]))
    print("The head is still tied to the embedding:", model.lm_head.weight is model.transformer.wte.weight)


def main() -> None:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    tokens = torch.randint(model.config.vocab_size, (1, 16))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "distilgpt2.gser")
        graphser.save({"model": model, "tokens": tokens, "logits": model(tokens).logits.detach()}, path)
        subprocess.run([sys.executable, __file__, path], check=True)


if __name__ == "__main__":
    reload(sys.argv[1]) if sys.argv[1:] else main()
