import gc
import os
import platform
import subprocess
import sys

import pytest

from klink_fast.cli.memory import lasting_imports

STEPS = """
import resource
from klink_fast.cli.memory import keep_freed_memory

def step():
    return len([b"x" * 2**23 for _ in range(8)])

keep_freed_memory()
step()
before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
step()
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


def faults(**settings):
    others = {k: v for k, v in os.environ.items() if not k.startswith(("MALLOC_", "GLIBC_"))}
    return int(subprocess.check_output([sys.executable, "-c", STEPS], env=others | settings))


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_freed_memory_is_reused_unless_the_user_says_otherwise():
    if not (usual := faults(MALLOC_TRIM_THRESHOLD_="0")):
        pytest.skip("this kernel counts no page faults")
    assert faults() < usual / 4


def test_the_collector_runs_again_after_a_failed_import():
    with pytest.raises(ImportError), lasting_imports():
        import no_such_module  # noqa: F401
    assert gc.isenabled()
