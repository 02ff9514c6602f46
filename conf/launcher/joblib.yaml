# @package _global_
# Several runs at once on this machine. Needs adaptdet[joblib].
defaults:
  - override /hydra/launcher: joblib

hydra:
  launcher:
    n_jobs: 2 # Not one for each core: a run takes about 2 GB.
    batch_size: 1
