"""Run test code in a new interpreter. This module does not import Keras."""

import os
import subprocess
import sys
from pathlib import Path

REPOSITORY_PATH = Path(__file__).parents[2]


def run_python(code, check=True, **environment):
    """Run `code` in a new process, which can import the `tests` package."""
    paths = os.pathsep.join([str(REPOSITORY_PATH), os.environ.get("PYTHONPATH", "")])
    environment = {**os.environ, "PYTHONPATH": paths, **environment}
    result = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True
    )
    assert not check or result.returncode == 0, result.stderr[-3000:]
    return result
