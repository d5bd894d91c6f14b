import os
import subprocess
import sys

COUNT_FAULTS = """
import resource
from trainer.allocator import keep_freed_memory

def faults_of_a_pass():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    activations = [b"x" * 2**20 for _ in range(64)]
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

keep_freed_memory()
print([faults_of_a_pass() for _ in range(3)][-1])
"""


def faults(**variables):
    command = [sys.executable, "-c", COUNT_FAULTS]
    return int(subprocess.check_output(command, env=os.environ | variables))


def test_freed_memory_is_not_faulted_in_again_unless_the_user_has_tuned_malloc():
    assert 10 * faults() < faults(MALLOC_TRIM_THRESHOLD_="131072")
