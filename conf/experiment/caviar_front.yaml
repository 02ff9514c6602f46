# @package _global_
# The boosted adaptation paper's camera, whose people are tiny.
defaults:
  - override /scene: caviar_front_unseen
  - override /method: boosted

min_height: 20
stated:
  - what: "Recall at precision 0.9 against the offline cascade (Fig. 3, on Munich airport)"
    points: 5
    figure: recall_at_precision_90
