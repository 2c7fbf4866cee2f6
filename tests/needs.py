"""Things that tests need from outside Python's standard library. Without them a test skips, except in CI."""

import importlib
import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def missing(reason):
    if os.environ.get("CI"):
        pytest.fail(f"{reason}, and CI is set", pytrace=False)
    pytest.skip(reason, allow_module_level=True)


def module(name):
    try:
        return importlib.import_module(name)
    except (ImportError, OSError) as error:
        missing(f"{name} cannot be imported ({error}); `make test` installs it where it can")


def program(name):
    path = os.pathsep.join([os.environ["PATH"], str(ROOT / ".tools" / "bin")])
    return shutil.which(name, path=path) or missing(f"{name} is not installed; `make test` installs it where it can")


def public_log(name):
    folder = os.environ.get("LASTSEEN_TEST_LOGS")
    if not folder:
        pytest.skip("LASTSEEN_TEST_LOGS does not name a folder of public interaction logs")
    return Path(folder) / name
