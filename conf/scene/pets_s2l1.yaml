video: ${data:scenes/PETS09-S2L1}
labels: ${data:scenes/PETS09-S2L1/gt/gt.txt}
