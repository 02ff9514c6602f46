# @package _global_
# The paper's sweep over the number of synthetic samples.
defaults:
  - override /scene: pets_s2l2_halves
  - override /method: boosted

compare_axis: synthetic samples
compare:
  "2000": {samples: {synthetic: 2000}}
  "4000": {samples: {synthetic: 4000}}
  "7000": {samples: {synthetic: 7000}}
  "10000": {samples: {synthetic: 10000}}
stated:
  - what: "Recall at precision 0.9 against the offline cascade (Fig. 3, on Munich airport)"
    points: 5
    figure: recall_at_precision_90
