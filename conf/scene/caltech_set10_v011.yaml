video: ${data:caltech/videos/set10/V011.seq}
labels: ${data:caltech/annotations/set10/V011.vbb}
protocol: caltech
