video: ${data:scenes/CAVIAR-corridor}
labels: ${data:scenes/CAVIAR-corridor/gt/gt.txt}
