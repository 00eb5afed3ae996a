"""Minimise the Branin function with BoTorch, in a loop that is killed and then resumed.

    python examples/bayesian_optimisation.py

Each round starts its fit from the last round's hyperparameters, which a repository keeps. The resumed loop
proposes the same candidates, to the last bit, as a loop that was never stopped. It needs botorch.
"""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from botorch.acquisition import LogExpectedImprovement
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.models.transforms import Normalize
from botorch.optim import optimize_acqf
from botorch.test_functions import Branin
from gpytorch.mlls import ExactMarginalLogLikelihood

import graphser

ROUNDS, KILLED_IN_ROUND = 4, 3
objective = Branin(negate=True)  # BoTorch maximises


def fit(x, y, repository, round_number):
    """Fit a GP to all data so far, starting from the last round's hyperparameters."""
    gp = SingleTaskGP(x, y, input_transform=Normalize(2))
    if round_number > 0:
        # Not simply the newest entry: a killed round may have stored its GP, but not its checkpoint.
        last_round = repository.find(metadata={"round": round_number - 1})[-1]
        graphser.load_into(gp, last_round)
    fit_gpytorch_mll(ExactMarginalLogLikelihood(gp.likelihood, gp))
    repository.add(gp, key="branin", metadata={"round": round_number})
    return gp


def first_round(repository):
    torch.manual_seed(0)
    lower, upper = objective.bounds
    x = lower + (upper - lower) * torch.rand(8, 2, dtype=torch.float64)
    y = objective(x).unsqueeze(-1)
    return {"gp": fit(x, y, repository, 0), "x": x, "y": y, "round": 0}


def optimise(folder, killed_in_round=None):
    """Run the rounds that the folder's last checkpoint has not seen, and return the final state."""
    checkpoints = graphser.Checkpoints(folder / "checkpoints")
    with graphser.Repository(folder / "gps.db") as repository:
        # Resuming also restores torch's random generator, from which the search for a candidate draws.
        state = checkpoints.resume(trust="botorch") or first_round(repository)
        for round_number in range(state["round"] + 1, ROUNDS + 1):
            improvement = LogExpectedImprovement(state["gp"], best_f=state["y"].max())
            candidate, _ = optimize_acqf(improvement, objective.bounds, q=1, num_restarts=4, raw_samples=64)
            x = torch.cat([state["x"], candidate])
            y = torch.cat([state["y"], objective(candidate).unsqueeze(-1)])
            place = ", ".join(f"{value:.6f}" for value in candidate[0].tolist())
            print(f"  round {round_number}: Branin({place}) = {-y[-1].item():.3f}", flush=True)

            state = {"gp": fit(x, y, repository, round_number), "x": x, "y": y, "round": round_number}
            if round_number == killed_in_round:
                os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))  # Windows has no SIGKILL
            checkpoints.save(state, round_number)
    return state


def main():
    with tempfile.TemporaryDirectory() as temporary:
        interrupted, undisturbed = Path(temporary, "interrupted"), Path(temporary, "undisturbed")
        print(f"A loop that is killed in round {KILLED_IN_ROUND}:", flush=True)
        subprocess.run([sys.executable, __file__, "--to-be-killed", interrupted], check=False)
        print("Resumed in another process:")
        resumed = optimise(interrupted)
        print("A loop that is never stopped:")
        reference = optimise(undisturbed)

        are_same = torch.equal(resumed["x"], reference["x"])
        print(f"\nThe same candidates: {'yes' if are_same else 'NO'}\n")
        print(graphser.describe(graphser.Checkpoints(interrupted / "checkpoints").latest))
    return 0 if are_same else 1


if __name__ == "__main__":
    if sys.argv[1:2] == ["--to-be-killed"]:
        optimise(Path(sys.argv[2]), KILLED_IN_ROUND)
    else:
        sys.exit(main())
