import os
import subprocess
import time

from repromatrix.backends.processes import OWNER_VARIABLE, ProcessTree


def test_a_process_that_is_in_the_middle_of_an_exec_does_not_escape():
    owner = f"test-{os.getpid()}."
    variables = {"PATH": os.defpath, OWNER_VARIABLE: owner}
    for _ in range(100):
        tree = ProcessTree(owner).skip_running()
        subprocess.run(["sh", "-c", "setsid env env env sleep 9 &"], env=variables)
        tree.kill()
    time.sleep(0.1)
    assert ProcessTree(owner).pids() == []
