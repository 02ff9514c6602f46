video: ${data:caltech/videos/set06/V002.seq}
labels: ${data:caltech/annotations/set06/V002.vbb}
protocol: caltech
