# @package _global_
# Boosted adaptation as published on CAVIAR's shop front, beside the paper's rivals (Fig. 2).
defaults:
  - boosted_comparison_paper
  - override /scene: caviar_shop

min_height: 35
stated: []
