# @package _global_
# Structural adaptation of the reference DPM.
defaults:
  - override /scene: pets_s2l2
  - override /method: structural

weights: ${data:models/inriaperson_final.mat}
method:
  outer_loops: 1 # On this scene, structural_convergence shows no gain from more.
stated:
  - {what: "Miss rate on S2L2: the joint method, with tracks, against the generic DPM (Fig. 2)", points: 14, result: tracks}
