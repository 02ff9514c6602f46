video: ${data:scenes/PETS09-S2L2}
labels: ${data:scenes/PETS09-S2L2/gt/gt.txt}
