# @package _global_
# The paper's Fig. 2 under its own conditions: no priors, no negatives and no fixed scale.
defaults:
  - pets_s2l2_paper

score_rounds: true
compare:
  scores alone: {mining: scores, outer_loops: 3}
  tracking then adaptation: {mining: tracks, outer_loops: 1}
  tracking then adaptation at ten times eta: {mining: tracks, outer_loops: 1, eta: 0.002}
  joint at fifty times eta: {eta: 0.01, outer_loops: 3}
stated:
  - {what: "Miss rate on S2L2: the joint method, with tracks, against the generic DPM (Fig. 2)", points: 14, result: tracks}
  - what: "Miss rate on S2L2: the joint method against tracking and then adapting, both with tracks (Fig. 2)"
    points: 4
    result: tracks
    baseline: "tracking then adaptation, tracks"
