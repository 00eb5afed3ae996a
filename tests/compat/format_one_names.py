"""What the fixtures of format 1 that hold graphser's own names contain. Do not edit this module.

A file stores the names of graphser's classes and functions, so each must stay loadable under its old name.
The files were written once by release 1, by running this module, and are never written again. They name
the classes and lambdas here.
"""

import datetime
import os
import pickle
import sys
import tempfile
import types
import weakref

import torch
from format_one import FOLDER, filled, ramp
from torch import nn

import graphser

PICKLE = FOLDER / "portable.pickle"
SHARDED = FOLDER / "sharded"
TOKEN_IDS = torch.tensor([[1, 4, 2, 9]])


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x):
        return self.fc(x).tanh()


class Syntax(nn.Module):
    """Uses the Python syntax for which a traced Network has steps of its own."""

    def __init__(self):
        super().__init__()
        self.block = Block()

    def forward(self, x):
        hidden = self.block(x) * 2
        if isinstance(hidden, torch.Tensor):
            hidden[:, 0] = x[:, 1]
        return hidden.T


def traced():
    return graphser.trace(filled(Syntax()))


def cut():
    """Return a Network cut at a value that a later step overwrites, so that it takes a snapshot."""
    network = graphser.Network()
    hidden = network.add("fc", nn.Linear(4, 4), network.input("x"))
    clamped = network.add("clamped", nn.Hardtanh(0.0, 0.1, inplace=True), hidden)
    left, right = network.split("halves", clamped, 2, dim=1)
    network.output(network.add("sum", torch.add, left, right))
    return filled(network).cut("fc", "sum")


def patch_classifier():
    """Return a model for patches of 5 positions. Its pool leaves the last one unused."""
    return filled(nn.Sequential(nn.AvgPool1d(2), nn.Conv1d(1, 2, 2)))


def dense():
    return graphser.rebuild(patch_classifier(), dense=True, example_inputs=(ramp(1, 1, 5),))


def batch_norms():
    return {
        mode: graphser.rebuild(filled(nn.BatchNorm1d(2)), batchnorm=mode) for mode in ("predict", "const")
    }


def step(state):
    state["model"].zero_grad()
    state["model"](ramp(3, 2)).square().sum().backward()
    state["optimizer"](state["model"].named_parameters())
    return state


def dynamic_optimizer():
    optimizer = graphser.DynamicOptimizer(torch.optim.Adam, {"lr": 0.1}, clip={"clip_norm": 1.0})
    return step({"model": filled(nn.Linear(2, 2)), "optimizer": optimizer})


def pyro_module():
    from pyro.nn import PyroModule

    return filled(PyroModule[nn.Linear](2, 2))


def tokenizer():
    import tokenizers

    vocabulary = {"?": 0, "good": 1, "dog": 2}
    result = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="?"))
    result.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    result.encode_special_tokens = True
    return result


def gpt2():
    """Return a model that was not recorded and has never been called."""
    import transformers

    config = transformers.GPT2Config(
        n_layer=2, n_embd=8, n_head=2, vocab_size=10, n_positions=8, bos_token_id=0, eos_token_id=0
    )
    return filled(transformers.GPT2Model(config))


def add_width(module, x):
    return x + module.fc.out_features


class Unpicklable(nn.Module):
    """Holds what pickle refuses: a closure, a method that its class lacks, and a weak reference."""

    def __init__(self, gain):
        super().__init__()
        self.fc = nn.Linear(2, 2)
        self.scale = lambda x: gain * x
        self.shift = types.MethodType(add_width, self)
        self.peer = weakref.ref(self.fc)

    def forward(self, x):
        return self.shift(self.scale(self.peer()(x)))


def portable():
    return graphser.portable(filled(Unpicklable(3.0)))


def before_sharding():
    """Return a model with tied weights, whose rows do not divide evenly between two ranks."""
    model = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 1))
    model[3].weight = model[2].weight
    return filled(model)


def write_shard(rank, store):
    from torch.distributed.fsdp import fully_shard

    from graphser.distributed import save

    timeout = datetime.timedelta(seconds=60)
    torch.distributed.init_process_group("gloo", init_method=store, rank=rank, world_size=2, timeout=timeout)
    model = before_sharding()
    fully_shard(model[0])
    fully_shard(model)
    save(model, SHARDED, metadata={"written by": "write_shard"})
    torch.distributed.destroy_process_group()


def write_all():
    """Write the fixtures. It fails if they are there already."""
    for build in (traced, cut, dense, batch_norms, dynamic_optimizer, pyro_module, tokenizer, gpt2):
        with open(FOLDER / f"{build.__name__}.gser", "xb") as file:
            graphser.save(build(), file, metadata={"written by": build.__name__})
    with open(PICKLE, "xb") as file:
        pickle.dump(portable(), file, protocol=4)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(write_shard, (f"file://{folder}/store",), nprocs=2)


if __name__ == "__main__":
    import format_one_names  # so that the files do not name __main__

    format_one_names.write_all()
