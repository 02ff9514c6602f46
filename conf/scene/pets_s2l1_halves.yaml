# Adapt on the first half, and test on the second.
video: ${data:scenes/PETS09-S2L1}
frames: "1:397"
test_frames: "398:795"
labels: ${data:scenes/PETS09-S2L1/gt/gt.txt}
