import os
import subprocess
import sys

HASH_GRANULES = """
import hashlib
import numpy as np
from adaptdet.kernels.channels import compute_granules
image = np.random.default_rng(0).integers(0, 256, (600, 800, 3), np.uint8)
print(hashlib.sha256(compute_granules(image, 4, True, 5, 2, (8, 8, 8))).hexdigest())
"""


def test_cached_kernel_matches_freshly_compiled_kernel(tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    compiled_hash = subprocess.check_output([sys.executable, "-c", HASH_GRANULES], env=environment)
    assert list(tmp_path.rglob("*.nbc"))
    assert subprocess.check_output([sys.executable, "-c", HASH_GRANULES], env=environment) == compiled_hash
