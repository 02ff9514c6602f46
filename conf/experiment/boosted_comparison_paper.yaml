# @package _global_
# The paper's Fig. 2 under its own conditions. The rival methods learn from the tracker's boxes and from their own false
# alarms, as their papers have it, and not from aligned or synthesized samples.
defaults:
  - boosted_s2l2_paper

compare:
  aligned samples only: {samples: {synthetic: 0}}
  incremental learning: {update: incremental, negatives_from_frames: true, samples: {synthetic: 0, eta: 0}}
  random ferns: {update: ferns, negatives_from_frames: true, samples: {synthetic: 0, eta: 0}}
  incremental learning on these samples: {update: incremental}
  with smaller people mined: {smaller_people: true}
