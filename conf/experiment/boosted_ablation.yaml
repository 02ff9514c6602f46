# @package _global_
# What each departure from the paper is worth.
defaults:
  - override /scene: pets_s2l2_halves
  - override /method: boosted

compare:
  priors alone: {update: none}
  no crowds: {crowd_share: 0}
  every layer kept: {cut: 20}
  half the layers kept: {cut: 10}
  no layer kept: {cut: 0}
stated:
  - what: "Recall at precision 0.9 against the offline cascade (Fig. 3, on Munich airport)"
    points: 5
    figure: recall_at_precision_90
