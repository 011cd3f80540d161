"""Makes the mock compute, before Python runs anything else."""

import os
import sys
import traceback
from pathlib import Path

sys.path.insert(0, os.getcwd())  # a checkout there has the attnfast that will be used
sys.path.insert(1, str(Path(__file__).parents[3]))
try:
    from tests.cuda_mock import computing

    computing.install()
except BaseException:  # Python would print one line and go on
    traceback.print_exc()
    os._exit(1)
del sys.path[:2]
