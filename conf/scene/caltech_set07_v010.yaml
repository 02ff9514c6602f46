video: ${data:caltech/videos/set07/V010.seq}
labels: ${data:caltech/annotations/set07/V010.vbb}
protocol: caltech
