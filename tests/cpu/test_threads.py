import subprocess
import sys
from pathlib import Path

import pytest
from support import available


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_kernels_run_on_torchs_threads_and_start_no_others():
    if reason := available("cpu"):
        pytest.skip(reason)
    script = Path(__file__).parents[1] / "support" / "shared_threads.py"
    subprocess.run([sys.executable, script], check=True)
