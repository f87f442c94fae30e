"""How users are told to install what an extra brings. The name "tunewell" on PyPI is not this project's."""

import shlex
import tomllib
from pathlib import Path

from tunewell.core.errors import EXTRAS, MissingExtra

ROOT = Path(__file__).parent.parent


def test_an_error_names_the_packages_of_its_extra():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    commands = {extra: shlex.split(str(MissingExtra("It", "that", extra)).split("`")[1]) for extra in EXTRAS}
    assert commands == {extra: ["pip", "install", *packages] for extra, packages in declared.items()}


def test_nothing_says_to_install_tunewell_from_pypi():
    patterns = "*.md", "docs/*.md", "src/**/*.py", "src/**/*.html", "examples/**/*.py", "examples/**/*.md"
    texts = {path: path.read_text() for pattern in patterns for path in ROOT.glob(pattern)}
    assert [path for path, text in texts.items() if "tunewell[" in text or "install tunewell" in text] == []
