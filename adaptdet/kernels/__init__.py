"""Numba twins of the operations that dominate a CPU scan. They release the GIL, so threads use every core."""
