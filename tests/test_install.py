"""lastseen as users install it. Its dependencies are lent by the running environment, so nothing is downloaded."""

import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from tests import needs
from tests.processes import ENVIRONMENT, Process

DOCKERFILE = (needs.ROOT / "deploy" / "Dockerfile").read_text()


def copy(names, folder):
    folder.mkdir()
    for name in names:
        source = needs.ROOT / name
        if source.is_dir():
            shutil.copytree(source, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(source, folder)
    return folder


class Install:
    """A virtual environment outside the checkout."""

    def __init__(self, folder):
        self.folder = folder
        venv.create(folder, symlinks=True)
        self.packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
        # Python reads no .pth in a folder that a .pth added, so the checkout's editable install stays out of sight.
        (self.packages / "lent.pth").write_text(sysconfig.get_path("purelib"))
        self.env = {name: value for name, value in ENVIRONMENT.items() if not name.startswith(("PYTHON", "GIT_"))}
        self.env |= {"PATH": f"{folder / 'bin'}:{self.env['PATH']}", "NUMBA_CACHE_DIR": str(folder / "kernels")}

    def run(self, *command, cwd=None):
        done = subprocess.run(
            command, cwd=cwd or self.folder, env=self.env, stdin=subprocess.DEVNULL, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def add(self, what):
        """Nothing of an earlier install is left."""
        for folder in self.packages.glob("lastseen*"):
            shutil.rmtree(folder)
        (self.folder / "bin" / "lastseen").unlink(missing_ok=True)
        offline = ["--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed"]
        self.run("python", "-m", "pip", "install", *offline, what)
        where = "import lastseen as a, lastseen_core as b, lastseen_service as c; print(a, b, c)"
        assert self.run("python", "-c", where).count(f"from '{self.packages}") == 3
        return self

    def check_demo(self):
        output = self.run(self.folder / "bin" / "lastseen", "demo", "--days", "8")
        held, seen = re.search(r"holds ([\d,]+) rows. Without eviction it would hold\s+([\d,]+)", output).groups()
        assert 0 < int(held.replace(",", "")) < int(seen.replace(",", ""))


@pytest.fixture(scope="module")
def sources():
    """What the Dockerfile builds from."""
    return [name for names in re.findall(r"^COPY (.*) /source/", DOCKERFILE, re.MULTILINE) for name in names.split()]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory, sources):
    """Built from the source distribution, which is thereby checked too."""
    source = copy(sources, tmp_path_factory.mktemp("wheel") / "source")
    subprocess.run([sys.executable, "-m", "build", "--no-isolation"], cwd=source, check=True)
    return next(source.glob("dist/*.whl"))


@pytest.fixture(scope="module")
def image(tmp_path_factory, wheel):
    """The wheel, installed and warmed up as the Dockerfile does it."""
    install = Install(tmp_path_factory.mktemp("image")).add(wheel)
    install.run(*shlex.split(re.search(r"^RUN NUMBA_CACHE_DIR=/opt/lastseen/kernels (.*)", DOCKERFILE, re.M)[1]))
    shutil.copy(needs.ROOT / "deploy" / "entrypoint.sh", install.folder)
    return install


def test_the_wheel_holds_every_file_of_the_packages_with_py_typed(wheel):
    files = {
        path.relative_to(needs.ROOT / side).as_posix()
        for side in ("core", "client", "service")
        for path in (needs.ROOT / side).rglob("*")
        if path.is_file() and not any(part.startswith((".", "__pycache__")) for part in path.parts[-2:])
    }
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == files
    assert {f"{package}/py.typed" for package in ("lastseen", "lastseen_core", "lastseen_service")} <= files


def test_the_build_context_is_just_what_the_dockerfile_copies(sources):
    patterns = (needs.ROOT / ".dockerignore").read_text().splitlines()
    assert "*" in patterns
    assert {pattern[1:] for pattern in patterns if pattern.startswith("!")} == {*sources, "deploy/entrypoint.sh"}


def test_the_images_worker_starts_on_the_kernels_compiled_into_it(image, tmp_path):
    class Worker(Process):
        is_ready = (tmp_path / "healthy").exists

    options = ["--device", "cpu", "--data-dir", tmp_path / "data", "--health-file", tmp_path / "healthy"]
    env = image.env | {"NUMBA_CACHE_DIR": str(tmp_path / "numba"), "NUMBA_DEBUG_CACHE": "1"}
    with Worker(["sh", image.folder / "entrypoint.sh", "worker", *options], tmp_path / "log", env) as worker:
        assert worker.stop() == 0
    assert f"data loaded from '{tmp_path}" in worker.log and "data saved" not in worker.log


def test_a_wheel_runs_the_demo_outside_the_checkout(image, wheel):
    image.add(wheel).check_demo()


def test_a_git_install_runs_the_demo_outside_the_checkout(image, sources, tmp_path):
    """It takes the wheel's place, where the kernels are already compiled."""
    repository = copy([*sources, ".gitignore"], tmp_path / "repository")
    git = [needs.program("git"), "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=no"]
    for command in ["init"], ["add", "."], ["commit", "--message", "The working tree"]:
        image.run(*git, *command, cwd=repository)
    image.add(f"git+{repository.as_uri()}").check_demo()
