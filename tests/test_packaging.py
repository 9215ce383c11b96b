"""What is built from the checkout works away from it."""

import shutil
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MODULE = """
    from dataclasses import dataclass
    import thresher

    assert "installed" in thresher.__file__

    @dataclass
    class Job:
        n: int

    @thresher.batch
    def work(items: list[Job]): ...

    app = thresher.App([work], store="sqlite:///jobs.db")
"""


def succeed(project, *command, **options):
    result = project.run(*command, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def wheel(project):
    succeed(project, sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", "source")
    return next(project.path.glob("dist/*.whl"))


def git_url(project):
    git = ("git", "-C", "source", "-c", "user.name=Test", "-c", "user.email=test@example.com")
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Copy"]):
        succeed(project, *git, *command)
    return f"git+{(project.path / 'source').as_uri()}"


@pytest.mark.parametrize("package", [wheel, git_url])
def test_it_installs_and_runs_outside_the_checkout(project, package):
    shutil.copytree(ROOT / "src", project.path / "source" / "src")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, project.path / "source")
    offline = ("--no-index", "--no-deps", "--no-build-isolation")
    succeed(
        project,
        sys.executable,
        "-m",
        "pip",
        "install",
        *offline,
        "-t",
        "installed",
        package(project),
    )
    shutil.rmtree(project.path / "source")

    project.env["PYTHONPATH"] = str(project.path / "installed")
    project.write("jobs.py", MODULE)
    command = project.path / "installed" / "bin" / "thresher"
    succeed(project, command, "publish", "jobs:app", "Job", input='{"n": 1}\n')
    assert succeed(project, command, "run", "jobs:app", "--drain").startswith("1 handled")
    assert "CREATE TABLE" in succeed(project, command, "migrate", "postgresql:///x", "--print")
    assert (project.path / "installed" / "thresher" / "py.typed").exists()
