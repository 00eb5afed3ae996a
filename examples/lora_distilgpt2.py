"""Fine-tune distilgpt2 with LoRA, ship the result as a small file, and load that in a new process.

It needs `pip install transformers peft`, and downloads `distilbert/distilgpt2`.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import graphser

NAME = "distilbert/distilgpt2"
PROMPT = "A graphser file holds"
SENTENCE = f"{PROMPT} names and values, and never any code."
# Where the package `kernels` is installed, transformers keeps one of its enums on the model.
TRUST = ["transformers", "peft", "kernels._internals.layer.mode.Mode"]


def reload(path: str) -> None:
    from transformers import AutoTokenizer

    saved = graphser.load(path, trust=TRUST)  # it finds the base beside the file
    model = saved["model"]
    logits = model(saved["tokens"]).logits[0, -1, :100]
    print("Bit-equal outputs in a new process:", torch.equal(logits, saved["logits"]))
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    prompt = tokenizer(PROMPT, return_tensors="pt")
    continued = model.generate(**prompt, max_new_tokens=9, pad_token_id=tokenizer.eos_token_id)
    print("It continues:", tokenizer.decode(continued[0]))


def fine_tune(model: torch.nn.Module, tokens: torch.Tensor) -> torch.nn.Module:
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    model = get_peft_model(model, LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True))
    optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], lr=1e-2)
    for _ in range(20):
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
    return model


def main() -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(NAME).eval()
    tokens = AutoTokenizer.from_pretrained(NAME)(SENTENCE, return_tensors="pt").input_ids
    with tempfile.TemporaryDirectory() as folder:
        base, tuned = Path(folder, "distilgpt2.gser"), Path(folder, "tuned.gser")
        graphser.save(model, base)
        model = fine_tune(model, tokens).eval()
        logits = model(tokens).logits[0, -1, :100].detach()
        graphser.save({"model": model, "tokens": tokens, "logits": logits}, tuned, base=base)
        print(f"The base takes {base.stat().st_size:,} bytes, and the fine-tune {tuned.stat().st_size:,}.")
        subprocess.run([sys.executable, __file__, tuned], check=True)


if __name__ == "__main__":
    reload(sys.argv[1]) if sys.argv[1:] else main()
