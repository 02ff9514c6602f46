# @package _global_
# The paper's Fig. 2 and 3. Priors are off, so that the methods differ only in what they teach the cascade.
defaults:
  - override /scene: pets_s2l2_halves
  - override /method: boosted

method:
  priors: false
compare:
  aligned samples only: {samples: {synthetic: 0}}
  incremental learning: {update: incremental}
  random ferns: {update: ferns}
stated:
  - what: "Recall at precision 0.9 against the offline cascade (Fig. 3, on Munich airport)"
    points: 5
    figure: recall_at_precision_90
