"""Kill an evaluation at many random moments, resume it on other ranks, and compare it with an uninterrupted one."""

import argparse
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd

from shapeval import load_run

COMMAND = [
    *(sys.executable, "-m", "shapeval", "evaluate", "--config", "tasks", "--model.name", "generator"),
    *("--methods", "[{name: shap-mdp, max_evals: 200}, {name: pda, patch: 8, stride: 4}, random]"),
    *("--metrics", "[residual, relevance_gain]", "--wandb", "disabled", "--trainer.accelerator", "cpu"),
    *("--batch_size", "24"),  # Groups of three samples, so that the kills fall inside and between groups.
]
SAMPLES_PER_KILL = 25


def start_job(output_directory: Path, sample_count: int, rank_count: int) -> subprocess.Popen[bytes]:
    options = {"data.samples": 5 * sample_count, "data.limit": sample_count, "trainer.devices": rank_count}
    arguments = [*COMMAND, *(f"--{name}={value}" for name, value in options.items()), f"--out={output_directory}"]
    return subprocess.Popen(arguments, start_new_session=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)


def wait_for_exit(job: subprocess.Popen[bytes], expected_code: int) -> None:
    output = job.communicate()[0]
    if job.returncode != expected_code:
        raise SystemExit(f"A job exited with {job.returncode}, but expected {expected_code}:\n{output.decode()}")


def count_started_samples(output_directory: Path) -> int:
    return len(list(output_directory.glob("samples/*")))


def list_stored_maps(output_directory: Path) -> set[tuple[str, str, float]]:
    """Identify each map by its sample, its method and its time, which would differ if it were computed again."""
    return set(load_run(output_directory).costs[["sample", "method", "seconds"]].itertuples(index=False))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--ranks", type=int, default=3, help="the maximum number of ranks")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    generator = random.Random(args.seed)
    sample_count = SAMPLES_PER_KILL * args.kills
    with tempfile.TemporaryDirectory() as directory:
        expected_run = Path(directory, "uninterrupted")
        killed_run = Path(directory, "killed")
        wait_for_exit(start_job(expected_run, sample_count, 1), 0)
        stored_maps: set[tuple[str, str, float]] = set()
        for kill_number in range(1, args.kills + 1):
            rank_count = generator.randint(1, args.ranks)
            threshold = count_started_samples(killed_run) + generator.randint(1, SAMPLES_PER_KILL // 2)
            job = start_job(killed_run, sample_count, rank_count)
            while count_started_samples(killed_run) < threshold and job.poll() is None:
                time.sleep(0.005)
            time.sleep(generator.uniform(0, 0.1))
            generator.choice([os.kill, os.killpg])(job.pid, signal.SIGKILL)
            wait_for_exit(job, -signal.SIGKILL)
            previous_maps = stored_maps
            stored_maps = list_stored_maps(killed_run)
            assert previous_maps <= stored_maps, "stored work was lost or repeated"
            print(f"Kill {kill_number}: {rank_count} ranks, {len(stored_maps)} maps stored", flush=True)
        wait_for_exit(start_job(killed_run, sample_count, generator.randint(1, args.ranks)), 0)
        assert stored_maps <= list_stored_maps(killed_run)
        scores = load_run(killed_run).scores
        pd.testing.assert_frame_equal(scores, load_run(expected_run).scores, rtol=0, atol=1e-4)
        print(f"After {args.kills} kills, all {len(scores):,} scores equal those of the uninterrupted run.")


if __name__ == "__main__":
    main()
