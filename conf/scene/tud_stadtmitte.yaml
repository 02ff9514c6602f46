video: ${data:scenes/TUD-Stadtmitte}
labels: ${data:scenes/TUD-Stadtmitte/gt/gt.txt}
