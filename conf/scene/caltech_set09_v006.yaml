video: ${data:caltech/videos/set09/V006.seq}
labels: ${data:caltech/annotations/set09/V006.vbb}
protocol: caltech
