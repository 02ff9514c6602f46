# @package _global_
# A Slurm job for each run. Needs adaptdet[submitit].
defaults:
  - override /hydra/launcher: submitit_slurm

hydra:
  launcher:
    cpus_per_task: 4
    mem_gb: 8
    timeout_min: 240
    max_num_timeout: 3 # A job that runs out of time is queued again, and resumes.
