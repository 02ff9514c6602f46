# @package _global_
# Boosted adaptation in a crowd, tested on frames that it never saw.
defaults:
  - override /scene: pets_s2l2_halves
  - override /method: boosted
stated:
  - what: "Recall at precision 0.9 against the offline cascade (Fig. 3, on Munich airport)"
    points: 5
    figure: recall_at_precision_90
