import subprocess
import sys

PROGRAM = """
import sys
sys.modules.update(dict.fromkeys(["av", "cvxpylayers", "decord", "ortools", "paho"]))
import adaptdet.cli, adaptdet.launcher, adaptdet.pipeline.summary, benchmarks.gpu
"""


def test_run_imports_nothing_that_kit_omits(pytestconfig):
    subprocess.run([sys.executable, "-c", PROGRAM], check=True, cwd=pytestconfig.rootpath)
