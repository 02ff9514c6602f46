# @package _global_
# What the departures from the paper are worth. The main run has the priors alone.
defaults:
  - override /scene: pets_s2l2
  - override /method: structural

weights: ${data:models/inriaperson_final.mat}
method:
  outer_loops: 0
compare:
  P alone: {outer_loops: 1, use_priors: false, filter_eta: 0}
  P and the priors: {outer_loops: 1, filter_eta: 0}
