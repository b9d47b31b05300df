"""Whether a cell used its GPU, from its samples and from what its Pythons reported at exit."""

from types import SimpleNamespace

import pytest

from repromatrix.hardware import nvml
from repromatrix.model import Gpu

T4 = Gpu(uuid="GPU-1", name="Tesla T4", capability=75, memory=16 << 30)
CONTEXT, OUR_PID = 300, 7


@pytest.mark.parametrize(
    ("mib", "pid", "reports", "used"),
    [
        (0, None, ["allocated"], True),
        (0, None, ["none"], False),
        (0, None, [], None),  # no Python could tell
        (900, 8, ["none"], None),  # another program's memory
        (900, None, [], True),  # NVML hides the pids, and the command was no Python
        (CONTEXT, OUR_PID, ["context"], False),
        (CONTEXT + 2, OUR_PID, ["context"], True),
        (CONTEXT + 100, OUR_PID, ["idle"], False),  # torch's own kernels
        (CONTEXT + 900, OUR_PID, ["idle"], None),
        (CONTEXT + 100, OUR_PID, ["idle", "context"], True),
    ],
)
def test_only_memory_beyond_an_empty_context_is_use(monkeypatch, mib, pid, reports, used):
    answers = {nvml._used_memory: 0, nvml._processes: []}
    monkeypatch.setattr(nvml, "_query", lambda gpu, call: answers[call])
    monkeypatch.setattr(nvml, "_bare_contexts", {T4: CONTEXT << 20})
    monitor = nvml.GpuMonitor([T4])
    answers[nvml._used_memory] = mib << 20
    if pid:
        answers[nvml._processes] = [SimpleNamespace(pid=pid, usedGpuMemory=mib << 20)]
    monitor.sample([OUR_PID])
    assert monitor.evidence(reports)[0] is used
