"""The installed package works outside the checkout."""

import shutil
import subprocess
import sys

import pytest
from cli_helpers import REPOSITORY_ROOT, start_process, wait_for_exit

from shapeval import load_run

PIP_COMMAND = (sys.executable, "-m", "pip")


def run_subprocess(*arguments, cwd):
    subprocess.run([str(argument) for argument in arguments], cwd=cwd, check=True, capture_output=True)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_package_trains_and_writes_report(tmp_path, source):
    source_directory = tmp_path / "source"
    site_directory = tmp_path / "site"
    ignore_build_files = shutil.ignore_patterns("__pycache__", "*.egg-info")
    for name in ("src", "callbacks", "configs"):
        shutil.copytree(REPOSITORY_ROOT / name, source_directory / name, ignore=ignore_build_files)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(REPOSITORY_ROOT / name, source_directory)
    if source == "wheel":
        run_subprocess(*PIP_COMMAND, "wheel", "--no-deps", "--wheel-dir", tmp_path, ".", cwd=source_directory)
        requirement = next(tmp_path.glob("*.whl"))
    else:
        for command in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit --message=copy"):
            run_subprocess("git", *command.split(), cwd=source_directory)
        requirement = f"git+{source_directory.as_uri()}"
    run_subprocess(*PIP_COMMAND, "install", "--no-deps", "--target", site_directory, requirement, cwd=tmp_path)
    modules = {path.relative_to(source_directory / "src") for path in source_directory.glob("src/shapeval/**/*.py")}
    assert {module for module in modules if not (site_directory / module).exists()} == set()
    shutil.rmtree(source_directory)

    def run_installed(*arguments):
        return wait_for_exit(start_process(*arguments, cwd=tmp_path, env={"PYTHONPATH": str(site_directory)}))

    assert str(site_directory) in run_installed("-c", "from shapeval import configs; print(configs.__file__)")
    options = ["--methods=[zero]", "--trainer.max_epochs=1", "--wandb=disabled", "--out=run"]
    assert "residual" in run_installed(site_directory / "bin" / "shapeval", "train", *options)
    assert len(load_run(tmp_path / "run").samples) == 16
    assert "zero" in (tmp_path / "run" / "report.html").read_text()
