# @package _global_
# Boosted adaptation as published, with its constants, and none of our additions.
defaults:
  - override /scene: pets_s2l2_halves
  - override /method: boosted

method:
  cut: 16 # The paper removes "several" of its 20 layers, and does not say how many.
  trust: 1
  crowd_share: 0
  hidden_share: 0
  smaller_people: false
  negatives_from_frames: false
  priors: false
  samples: {company: 0}
stated:
  - what: "Recall at precision 0.9 against the offline cascade (Fig. 3, on Munich airport)"
    points: 5
    figure: recall_at_precision_90
