# @package _global_
# The paper's Fig. 4, on Caltech's set07/V011. The user supplies the video and its labels.
defaults:
  - override /scene: caltech_set07_v011
  - override /method: structural

weights: ${data:models/inriaperson_final.mat}
stated:
  - {what: "Miss rate against the generic DPM, at least (Fig. 4)", points: 7, result: tracks}
