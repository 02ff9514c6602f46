# @package _global_
# The paper's other two ways of mining (Fig. 2) on Bahnhof, with our defaults.
defaults:
  - eth_bahnhof

compare:
  scores alone: {mining: scores}
  tracking then adaptation: {mining: tracks}
