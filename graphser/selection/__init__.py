"""Chooses a Gaussian-process kernel for data, by BIC or by approximate Bayesian computation.

`select_kernel` copies the user's kernels into *candidates*, and fits each by maximum marginal likelihood from
many starting points. One of two methods then ranks them:

- "bic" scores each fit by the Bayesian information criterion. It grows the best kernels by sums and products,
  fits those too, and repeats that up to `depth`.
- "abc-smc" draws hyperparameters from each kernel's prior, and keeps the draws that predict the data within
  a tolerance which shrinks in each generation. A kernel's probability is the weight of its draws.

| file | job |
|---|---|
| `search.py` | `select_kernel`: checks the arguments and runs a method. Start here |
| `data.py`, `candidates.py` | check and copy the user's data and kernels |
| `identity.py` | tells which kernels are the same, so that none is fitted twice |
| `bic.py` | the beam search by BIC |
| `abc_smc.py`, `smc.py` | the ranking by ABC-SMC, and its sampler, which knows nothing of kernels |
| `fitting.py` | fits one kernel: starting points, then L-BFGS |
| `space.py` | maps a kernel's hyperparameters to a point, and a point to a covariance matrix |
| `priors.py`, `periodogram.py` | say which points are plausible for the data |
| `gaussian.py` | the algebra of an exact Gaussian process |
| `workers.py` | runs jobs, here or on an executor |
| `journal.py` | stores results in a repository, and resumes from them |
| `result.py`, `model.py`, `plotting.py` | the ranking, the Gaussian process of an entry, and the figure |
"""

from graphser.selection.search import select_kernel

__all__ = ["select_kernel"]
