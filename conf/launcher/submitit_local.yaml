# @package _global_
# submitit without Slurm, to try a sweep before queueing it: every run starts at once. Needs adaptdet[submitit].
defaults:
  - override /hydra/launcher: submitit_local

hydra:
  launcher:
    timeout_min: 240
