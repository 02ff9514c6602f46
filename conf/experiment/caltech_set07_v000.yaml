# @package _global_
# The paper's Fig. 4, on Caltech's set07/V000. The user supplies the video and its labels.
defaults:
  - override /scene: caltech_set07_v000
  - override /method: structural

weights: ${data:models/inriaperson_final.mat}
