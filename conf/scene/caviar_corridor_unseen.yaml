# Adapt on the camera's two unlabelled clips, and test on the labelled one.
video:
  - ${data:scenes/CAVIAR-corridor/unlabelled/EnterExitCrossingPaths1cor.mpg}
  - ${data:scenes/CAVIAR-corridor/unlabelled/OneLeaveShopReenter1cor.mpg}
test_video: ${data:scenes/CAVIAR-corridor}
labels: ${data:scenes/CAVIAR-corridor/gt/gt.txt}
