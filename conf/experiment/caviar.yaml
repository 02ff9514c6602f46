# @package _global_
# Boosted adaptation on the corridor camera, tested on a clip that it never saw.
defaults:
  - override /scene: caviar_corridor_unseen
  - override /method: boosted
stated:
  - what: "Recall at precision 0.9 against the offline cascade (Fig. 3, on Munich airport)"
    points: 5
    figure: recall_at_precision_90
