# @package _global_
# Structural adaptation of the reference DPM.
defaults:
  - override /scene: pets_s2l1
  - override /method: structural

weights: ${data:models/inriaperson_final.mat}
