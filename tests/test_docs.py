"""Every page's examples run, in order, in one folder. A block that starts with a file's name is that file."""

import os
import re
import sys
from pathlib import Path

import pytest
from tools import need

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
# What an example may contain, and the tool that it then needs.
TOOLS = {"tw.OpenCL(": "pocl", "tw.HIP(": "clang-22", "tw.Fortran(": "gfortran", "template <typename": "g++"}
RUNNER = r"""
    import pathlib, re, subprocess
    scope = {"__name__": "__main__"}
    for language, code in re.findall(r"(?ms)^```(\w+)\n(.*?)^```$", pathlib.Path(sys.argv[1]).read_text()):
        if name := re.match(r"(?:#|//|!) ([\w-]+\.\w+)\n", code):
            pathlib.Path(name[1]).write_text(code)
        elif language == "python":
            exec(code, scope)
        elif language == "sh":
            subprocess.run(["bash", "-e", "-c", code], check=True)
"""


@pytest.mark.usefixtures("primed")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```" in page.read_text()], ids=lambda page: page.name
)
def test_the_examples_run(page, project):
    code = "".join(page.read_text().split("```")[1::2])
    need(*(tool for words, tool in TOOLS.items() if words in code))
    ran = project.python(RUNNER, page, PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    assert ran.status == 0, ran.out + ran.err


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```", "", page.read_text())
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)", prose):
        text = (page.parent / target if target else page).read_text(errors="replace")
        headings = [
            re.sub(r"[^\w -]", "", line).strip().lower().replace(" ", "-")
            for line in text.splitlines()
            if line.startswith("#")
        ]
        assert not anchor or anchor in headings


def test_the_reference_names_everything_that_is_public():
    import tunewell as tw
    from tunewell.cli.main import VERBS
    from tunewell.core.options import Options

    text = (ROOT / "docs/reference.md").read_text()
    assert all(
        f"`tw.{name}" in text or f" tw.{name}" in text
        for name in tw.__all__
        if getattr(tw, name) != tw.__version__
    )
    assert all(f"`{name}" in text for name in (*VERBS, *Options._fields, *tw.stats()))
