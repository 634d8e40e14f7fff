"""ProcessGroup within one process. test_ranks.py covers its collective operations."""

import subprocess
import sys

import pytest
from lightning import Trainer

from shapeval.distributed import JobInterrupted, ProcessGroup


def test_check_peers_alive_names_failed_rank_and_ignores_finished_rank(monkeypatch):
    processes = [subprocess.Popen([sys.executable, "-c", f"raise SystemExit({exit_code})"]) for exit_code in (0, 9)]
    for process in processes:
        process.wait()
    monkeypatch.setattr("shapeval.distributed.process_group.get_child_processes", lambda trainer: processes)
    process_group = ProcessGroup(Trainer(accelerator="cpu", logger=False))
    with pytest.raises(JobInterrupted, match="Rank 2 exited with code 9") as error_info:
        process_group.check_peers_alive()
    assert error_info.value.exit_code == 1
