# The second path of each pair is another layout under $ADAPTDET_DATA: a MOTChallenge sequence, and ETH's own labels.
video: ${data:scenes/ETH-Bahnhof/left,scenes/ETH-Bahnhof}
labels: ${data:scenes/ETH-Bahnhof/annotations.idl,formats/bahnhof-annot.idl,scenes/ETH-Bahnhof/gt/gt.txt}
