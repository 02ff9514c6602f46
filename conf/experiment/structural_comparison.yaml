# @package _global_
# The paper's Fig. 2: generic, two baselines, and the joint method. All but the first have the same scene priors.
defaults:
  - override /scene: pets_s2l2
  - override /method: structural

weights: ${data:models/inriaperson_final.mat}
compare:
  scores alone: {mining: scores}
  tracking then adaptation: {mining: tracks}
stated:
  - {what: "Miss rate on S2L2: the joint method, with tracks, against the generic DPM (Fig. 2)", points: 14, result: tracks}
  - what: "Miss rate on S2L2: the joint method against tracking and then adapting, both with tracks (Fig. 2)"
    points: 4
    result: tracks
    baseline: "tracking then adaptation, tracks"
