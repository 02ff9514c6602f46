video: ${data:caltech/videos/set07/V011.seq}
labels: ${data:caltech/annotations/set07/V011.vbb}
protocol: caltech
