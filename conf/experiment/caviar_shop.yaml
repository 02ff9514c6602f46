# @package _global_
# Boosted adaptation with our defaults, on a clip of CAVIAR's shop front.
defaults:
  - override /scene: caviar_shop
  - override /method: boosted

min_height: 35
