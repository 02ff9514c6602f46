"""Masks of the windows that a scan visits."""

import numpy as np

from adaptdet.kernels.simd import kernel


@kernel
def threshold_box_means(sums: np.ndarray, rows: np.ndarray, columns: np.ndarray, min_mean: float) -> np.ndarray:
    """Return an (R, C) mask of the boxes whose mean reaches `min_mean`, from an integral image and box limits.

    `rows` is (2, R) and `columns` is (2, C): the start and the end of each.
    """
    mask = np.empty((rows.shape[1], columns.shape[1]), np.bool_)
    band = np.empty(sums.shape[1], sums.dtype)
    for y in range(len(mask)):
        top = rows[0, y]
        bottom = rows[1, y]
        if y and top == rows[0, y - 1] and bottom == rows[1, y - 1]:
            for x in range(mask.shape[1]):
                mask[y, x] = mask[y - 1, x]
            continue
        for x in range(len(band)):
            band[x] = sums[bottom, x] - sums[top, x]
        for x in range(mask.shape[1]):
            left = columns[0, x]
            right = columns[1, x]
            mask[y, x] = band[np.uint64(right)] - band[np.uint64(left)] >= min_mean * (bottom - top) * (right - left)
    return mask


@kernel
def find_row_runs(mask: np.ndarray) -> np.ndarray:
    """Return each row's runs of True as (N, 4) rectangles: top, left, bottom and right, ends excluded."""
    runs = np.empty((len(mask) * (mask.shape[1] // 2 + 1), 4), np.int64)
    count = 0
    for y in range(len(mask)):
        start = 0
        for x in range(mask.shape[1] + 1):
            if x == mask.shape[1] or not mask[y, x]:
                if start < x:
                    runs[count, 0] = y
                    runs[count, 1] = start
                    runs[count, 2] = y + 1
                    runs[count, 3] = x
                    count += 1
                start = x + 1
    return runs[:count]
