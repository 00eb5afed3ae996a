"""The first load of a process imports only what its file and its options need."""

import numpy as np
from helpers import run_code
from torch import nn

import graphser


def test_a_plain_load_imports_nothing_that_it_does_not_need(tmp_path):
    graphser.save(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), tmp_path / "model.gser")
    graphser.save([np.arange(3), np.random.default_rng(5)], tmp_path / "numpy.gser")
    printed = run_code(
        """
        import gc, sys, torch
        before = set(sys.modules)
        collections = []
        gc.callbacks.append(lambda phase, info: collections.append(phase))

        import graphser
        graphser.load("model.gser")
        print(collections.count("start"), gc.isenabled())
        print(*set(sys.modules) - before)

        array, generator = graphser.load("numpy.gser")
        print(array.tolist(), generator.integers(1000))
        """,
        cwd=tmp_path,
    )
    collector, imported, later = printed.splitlines()
    collections, is_running = collector.split()
    assert int(collections) <= 4 and is_running == "True"  # imports with it running set off dozens
    not_needed = (
        "fsspec gpytorch networkx numpy.random rich scipy graphser._changes graphser.transforms "
        "graphser._core.capture.walker graphser._core.reconcile.construct graphser._core.reconcile.patch "
        "graphser._core.storage.writer graphser._core.code.fingerprint graphser._core.capture.recording "
        "graphser._core.values.encoder graphser._core.values.containers"
    )
    assert set(imported.split()) & set(not_needed.split()) == set()
    assert later == f"[0, 1, 2] {np.random.default_rng(5).integers(1000)}"
