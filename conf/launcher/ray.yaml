# @package _global_
# A Ray task for each run, on the cluster at hydra.launcher.ray.init.address or else on this machine.
# Needs adaptdet[ray].
defaults:
  - override /hydra/launcher: ray

hydra:
  launcher:
    ray:
      init:
        include_dashboard: false
        object_store_memory: null # The launcher's own default is refused by a running cluster.
      remote:
        num_cpus: 2
        num_gpus: 0
