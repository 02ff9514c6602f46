# @package _global_
# The synthetic scene, with every default.
defaults:
  - override /scene: demo
