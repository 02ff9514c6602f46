# @package _global_
# Boosted adaptation, tested on frames that it never saw.
defaults:
  - override /scene: pets_s2l1_halves
  - override /method: boosted
