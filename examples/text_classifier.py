"""Train a text classifier, be interrupted, resume, and predict labels, all from one file.

    python examples/text_classifier.py run.gser train --stop-after 20   # as if the job were killed
    python examples/text_classifier.py run.gser train                   # goes on from the last checkpoint
    python examples/text_classifier.py run.gser predict "heavy rain tomorrow" "a late goal"

It needs scikit-learn. The sentences are generated from the word lists below.
"""

import argparse
import os
import random

import numpy as np
import torch
from sklearn.preprocessing import LabelEncoder
from torch import nn

import graphser

STEPS, SAVE_EVERY = 60, 10
FILLERS = ["a", "the", "late", "heavy", "today", "tomorrow", "again", "some"]
TOPICS = {
    "cooking": ["oven", "garlic", "simmer", "flour", "soup", "butter"],
    "sport": ["goal", "referee", "match", "team", "league", "penalty"],
    "weather": ["rain", "storm", "fog", "sunny", "wind", "frost"],
}


class Vocabulary:
    """Turns texts into rows of word numbers. 0 stands for padding and for unknown words."""

    def __init__(self, texts):
        words = sorted({word for text in texts for word in text.split()})
        self.numbers = {word: number for number, word in enumerate(words, 1)}

    def transform(self, texts, length=8):
        rows = [[self.numbers.get(word, 0) for word in text.lower().split()] for text in texts]
        return np.array([(row + [0] * length)[:length] for row in rows])


def corpus():
    draw = random.Random(0)
    topics = draw.choices(list(TOPICS), k=300)
    return [" ".join(draw.sample(FILLERS, 3) + draw.sample(TOPICS[topic], 2)) for topic in topics], topics


def start(texts, topics):
    torch.manual_seed(0)
    vocabulary = Vocabulary(texts)
    embedding = nn.EmbeddingBag(len(vocabulary.numbers) + 1, 16, padding_idx=0)
    model = nn.Sequential(embedding, nn.Dropout(0.2), nn.Linear(16, len(TOPICS)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS),
        "vocabulary": vocabulary,
        "labels": LabelEncoder().fit(topics),
        "step": 0,
    }


def train(path, stop_after=STEPS):
    texts, topics = corpus()
    if os.path.exists(path):
        run = graphser.load(path, trust=[Vocabulary])
        torch.set_rng_state(run["rng"].get_state())
        print(f"Resuming at step {run['step']}")
    else:
        run = start(texts, topics)
    x, y = torch.tensor(run["vocabulary"].transform(texts)), torch.tensor(run["labels"].transform(topics))
    while run["step"] < min(stop_after, STEPS):
        batch = torch.randint(len(x), (32,))
        loss = nn.functional.cross_entropy(run["model"](x[batch]), y[batch])
        run["optimizer"].zero_grad()
        loss.backward()
        run["optimizer"].step()
        run["scheduler"].step()
        run["step"] += 1
        if run["step"] % SAVE_EVERY == 0:
            graphser.save(run | {"rng": torch.default_generator}, path)
            print(f"Step {run['step']}: loss {loss.item():.4f}, saved")


def predict(path, texts):
    run = graphser.load(path, only=["model", "vocabulary", "labels"], trust=[Vocabulary])
    return graphser.predict(
        run["model"], run["vocabulary"].transform(texts), output="labels", labels=run["labels"]
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("train").add_argument("--stop-after", type=int, default=STEPS, metavar="STEP")
    commands.add_parser("predict").add_argument("texts", nargs="+")
    args = parser.parse_args()
    if args.command == "train":
        train(args.file, args.stop_after)
    else:
        for text, label in zip(args.texts, predict(args.file, args.texts)):
            print(f"{label}: {text}")
