# @package _global_
# The paper's Fig. 3: miss rate by outer loop, with no early stop.
defaults:
  - override /scene: pets_s2l2
  - override /method: structural

weights: ${data:models/inriaperson_final.mat}
method:
  outer_loops: 4
  settled: 0
score_rounds: true
stated:
  - {what: "Miss rate on S2L2: the joint method, with tracks, against the generic DPM (Fig. 2)", points: 14, result: tracks}
