# A MOTChallenge sequence under $ADAPTDET_DATA. It has no download.
video: ${data:scenes/CAVIAR-shop}
labels: ${data:scenes/CAVIAR-shop/gt/gt.txt}
