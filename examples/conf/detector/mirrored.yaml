kind: mirrored.Mirrored
penalty: 0.1
