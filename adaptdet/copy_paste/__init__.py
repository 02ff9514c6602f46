"""Copy-paste augmentation: cut people out of frames and composite them into synthetic images.

`selection` chooses the people. One of two strategies segments them: `dictionary_segmentation` (the boosted paper's, for
upright people in a detector's window) or `contour_segmentation` (for any pose and a moving camera). `cutouts` holds the
results, `layout` samples positions for them, and `compositing` and `crowds` paste them.
"""
