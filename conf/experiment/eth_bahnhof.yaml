# @package _global_
# The paper's Fig. 4 on ETH's Bahnhof, with our defaults.
defaults:
  - override /scene: eth_bahnhof
  - override /method: structural

weights: ${data:models/inriaperson_final.mat}
fps: 14
stated:
  - {what: "Miss rate against the generic DPM, at least (Fig. 4)", points: 7, result: tracks}
