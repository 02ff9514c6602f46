# @package _global_
# Structural adaptation of the reference DPM.
defaults:
  - override /scene: tud_stadtmitte
  - override /method: structural

weights: ${data:models/inriaperson_final.mat}
