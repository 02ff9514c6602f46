# @package _global_
# Algorithm 1 as published, with its constants.
defaults:
  - override /scene: pets_s2l2
  - override /method: structural

weights: ${data:models/inriaperson_final.mat}
detector:
  max_boxes: 100
method:
  eta: 0.0002 # The paper does not state it. Larger values drift: see docs/results.md.
  outer_loops: 5
  inner_loops: 8
  settled: 0
  max_frames: null
  costs: {xi1: -1, xi2: 0.2, entry: 10, per_second: false, predict_motion: false}
  negative_weight: 0
  fixed_scale: false
  use_priors: false
  filter_eta: 0
  floor: -1
tracks:
  costs: ${method.costs}
  refine: false
stated:
  - {what: "Miss rate on S2L2: the joint method, with tracks, against the generic DPM (Fig. 2)", points: 14, result: tracks}
