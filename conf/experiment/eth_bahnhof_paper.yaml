# @package _global_
# Algorithm 1 as published on Bahnhof, beside the paper's other two ways of mining.
defaults:
  - pets_s2l2_paper
  - override /scene: eth_bahnhof

fps: 14
compare:
  scores alone: {mining: scores, outer_loops: 3}
  tracking then adaptation: {mining: tracks, outer_loops: 1}
stated:
  - {what: "Miss rate against the generic DPM, at least (Fig. 4)", points: 7, result: tracks}
