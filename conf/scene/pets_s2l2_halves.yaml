# Adapt on the first half, and test on the second.
video: ${data:scenes/PETS09-S2L2}
frames: "1:218"
test_frames: "219:436"
labels: ${data:scenes/PETS09-S2L2/gt/gt.txt}
