"""The deformable part model (Felzenszwalb, Girshick, McAllester and Ramanan, TPAMI 2010)."""
