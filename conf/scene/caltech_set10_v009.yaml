video: ${data:caltech/videos/set10/V009.seq}
labels: ${data:caltech/annotations/set10/V009.vbb}
protocol: caltech
