# @package _global_
# Structural adaptation of the reference DPM, from a moving camera.
defaults:
  - override /scene: eth_sunnyday
  - override /method: structural

weights: ${data:models/inriaperson_final.mat}
