# No video: the synthetic scene, drawn with its labels.
video: null
