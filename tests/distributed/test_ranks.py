"""Jobs with several real processes, on the CPU."""

import os
import signal
import socket

import pytest
import torch
from cli_helpers import (
    REPOSITORY_ROOT,
    assert_same_scores,
    pop_evaluation_count,
    start_process,
    wait_for_exit,
    wait_until,
)

from shapeval import load_run

SINGLE_SAMPLE_GROUPS = ("--batch_size", 8)


def find_free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return str(listener.getsockname()[1])


@pytest.mark.parametrize("sample_count", [1, 5, 7])
def test_scores_do_not_depend_on_rank_count(workspace, sample_count):
    assert workspace.run_evaluate("single", "--data.limit", sample_count) == 0
    assert len(workspace.load_run("single").samples) == sample_count
    for rank_count in (2, 3):
        run_name = f"ranks-{rank_count}"
        process = workspace.start_evaluate(run_name, "--data.limit", sample_count, "--trainer.devices", rank_count)
        output = wait_for_exit(process)
        assert_same_scores(workspace.path / "single", workspace.path / run_name)
        assert workspace.count_finished_samples(run_name) == sample_count
        assert output.count("Report:") == 1


def test_nodes_share_one_new_run_directory_and_wandb_run(workspace):
    assert workspace.run_evaluate("single") == 0
    rendezvous_env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": find_free_port()}
    options = ["--trainer.num_nodes", 2, "--wandb", "offline"]
    processes = [workspace.start_evaluate(None, *options, env=rendezvous_env | {"NODE_RANK": rank}) for rank in "01"]
    for process in processes:
        wait_for_exit(process)
    run_directories = list((workspace.path / "runs").iterdir())
    assert len(run_directories) == 1
    assert_same_scores(workspace.path / "single", run_directories[0])
    assert (run_directories[0] / ".live" / "1.done").read_text().count("\n") == 3
    assert len(list(run_directories[0].glob("wandb/offline-run-*"))) == 1


def test_torchrun_job_waits_for_rank_slower_than_ddp_timeout(workspace):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={find_free_port()}"]
    strategy = "{class_path: DDPStrategy, init_args: {timeout: '0:00:15'}}"
    methods = "[{class_path: plugins.FaultyRankExplainer, delay_seconds: 20}]"
    options = ["--data.limit", 3, "--trainer.devices", 2, "--trainer.strategy", strategy, "--methods", methods]
    wait_for_exit(workspace.start_evaluate("run", *options, launcher=launcher))
    run = workspace.load_run("run")
    assert run.costs["seconds"].gt(15).sum() == 1
    assert len(run.samples) == 3


def test_killed_job_resumes_with_other_rank_count_without_repeating_work(workspace):
    batch_log_path = workspace.path / "batches.log"
    assert workspace.run_evaluate("uninterrupted", batch_log_path=batch_log_path) == 0
    total_count = pop_evaluation_count(batch_log_path)
    assert workspace.run_evaluate("uninterrupted", batch_log_path=batch_log_path) == 0
    startup_count = pop_evaluation_count(batch_log_path)
    assert startup_count < 12

    options = ["--trainer.devices", 2, *SINGLE_SAMPLE_GROUPS]
    process = workspace.start_evaluate("run", *options, batch_log_path=batch_log_path, delay_seconds=0.05)
    wait_until(lambda: workspace.count_finished_samples("run") >= 3, process)
    assert "in use by another job" in workspace.run_evaluate("run")
    process.kill()  # This kills only rank 0. Rank 1 must detect that and exit.
    wait_for_exit(process, -signal.SIGKILL)
    pop_evaluation_count(batch_log_path)
    stored_count = workspace.load_run("run").costs["passes"].sum()
    assert 0 < stored_count < workspace.load_run("uninterrupted").costs["passes"].sum()

    assert workspace.run_evaluate("run", batch_log_path=batch_log_path, delay_seconds=0.05) == 0
    assert pop_evaluation_count(batch_log_path) <= total_count - stored_count
    assert_same_scores(workspace.path / "uninterrupted", workspace.path / "run")


@pytest.mark.parametrize(("signal_number", "send_signal"), [(signal.SIGINT, os.killpg), (signal.SIGTERM, os.kill)])
def test_signal_stops_all_ranks_without_traceback(workspace, signal_number, send_signal):
    options = ["--trainer.devices", 2, "--data.workers", 1, *SINGLE_SAMPLE_GROUPS]
    process = workspace.start_evaluate("run", *options, batch_log_path="batches.log", delay_seconds=0.05)
    wait_until(lambda: workspace.count_finished_samples("run") >= 1, process)
    send_signal(process.pid, signal_number)
    output = wait_for_exit(process, 128 + signal_number)
    assert f"Interrupted by {signal_number.name}. To resume" in output
    assert "Traceback" not in output, output
    assert workspace.run_evaluate("run") == 0
    assert workspace.run_evaluate("uninterrupted") == 0
    assert_same_scores(workspace.path / "uninterrupted", workspace.path / "run")


def test_crashed_rank_ends_job(workspace):
    methods = "[{class_path: plugins.FaultyRankExplainer, crash_run_directory: run}]"
    process = workspace.start_evaluate("run", "--trainer.devices", 2, "--methods", methods)
    output = wait_for_exit(process, [1, -signal.SIGKILL])
    # Either ProcessGroup or Lightning's process observer detects the crash first.
    assert "Completed results are saved" in output or "terminated with code 9" in output
    assert "Traceback" not in output, output
    assert len(workspace.load_run("run").scores) > 0


def test_train_on_two_ranks(tmp_path):
    options = ["--trainer.devices=2", "--trainer.accelerator=cpu", "--data.batch_size=16"]
    options += ["--methods=[gradient]", "--wandb=disabled", "--out=run"]
    wait_for_exit(start_process(REPOSITORY_ROOT / "train.py", *options, cwd=tmp_path))
    run = load_run(tmp_path / "run")
    assert run.manifest.test_accuracy > 0.8
    assert len(run.samples) == 16


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_scores_on_two_gpus_match_cpu(workspace):
    options = ["--methods", "[{name: shap-mdp, max_evals: 40}, {name: cpda, patch: 8, stride: 4}]"]
    options += ["--precision", "fp32"]
    assert workspace.run_evaluate("cpu", *options) == 0
    wait_for_exit(workspace.start_evaluate("gpus", *options, "--trainer.accelerator", "cuda", "--trainer.devices", 2))
    assert_same_scores(workspace.path / "cpu", workspace.path / "gpus")
