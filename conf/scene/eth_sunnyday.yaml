video: ${data:scenes/ETH-Sunnyday}
labels: ${data:scenes/ETH-Sunnyday/gt/gt.txt}
