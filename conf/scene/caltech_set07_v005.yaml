video: ${data:caltech/videos/set07/V005.seq}
labels: ${data:caltech/annotations/set07/V005.vbb}
protocol: caltech
