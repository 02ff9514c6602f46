video: ${data:caltech/videos/set07/V000.seq}
labels: ${data:caltech/annotations/set07/V000.vbb}
protocol: caltech
