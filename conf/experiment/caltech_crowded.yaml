# @package _global_
# The paper's Fig. 3: miss rate by outer loop, on Caltech's eight most crowded test videos. Run it with -m.
defaults:
  - override /scene: caltech_set07_v000
  - override /method: structural

weights: ${data:models/inriaperson_final.mat}
method:
  outer_loops: 5
  settled: 0
score_rounds: true
hydra:
  sweeper:
    params:
      scene: >-
        caltech_set07_v000,caltech_set10_v011,caltech_set07_v011,caltech_set07_v010,
        caltech_set07_v005,caltech_set09_v006,caltech_set10_v009,caltech_set06_v002
stated:
  - {what: "Miss rate, as a mean over the eight videos (Fig. 3)", points: 16, result: tracks}
