# The dataclasses hold the defaults: `python -m adaptdet.run --cfg job` prints them all.
defaults:
  - defaults/run@_here_
  - scene: demo
  - reader: pyav
  - detector: auto
  - solver: projected_gradient
  - method: distill
  - launcher: null
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

hydra:
  output_subdir: null
  job:
    name: adaptdet
  callbacks:
    table:
      _target_: adaptdet.launcher.SweepTable
  run:
    dir: .
  sweep:
    dir: ${or_else:${out},outputs/${now:%Y-%m-%d_%H-%M-%S}}
    subdir: ${hydra.job.num}
