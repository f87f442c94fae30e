"""`explain` and `export` after a stored winner has failed a check on another kind of size."""

import pytest
from databases import written
from fake_clock import TAKES

from tunewell.catalog.open import open_database
from tunewell.core.records import is_check

# The larger the block, the faster. Only a block of 1 does the remainder.
SOURCE = f"""{TAKES.strip()}
void fill(long n, float *y) {{
    takes(0.01 + 1.0 / BLOCK);
    for (long i = 0; i < n / BLOCK * BLOCK; i++) y[i] = 2;
}}
"""
KERNELS = """
import numpy as np, tunewell as tw
fill = tw.Kernel(
    "fill", tw.C("fill.c", sizes={{"y": "n"}}), space=tw.Space({{"BLOCK": {blocks}}}{where}), key=["n"],
    bucket={{"n": tw.pow2}}, reference=lambda n, y: {{"y": np.full_like(y, 2)}}, {inputs}
)
"""
INPUTS = "inputs=lambda problem: (problem['n'], np.zeros(problem['n'], 'f4'))"
CALL = """
    from kernels import fill
    say([fill.resolve(n, np.zeros(n, 'f4')).config["BLOCK"] for n in map(int, sys.argv[1:])])
"""


@pytest.fixture
def declare(project, primed):
    def declare(blocks=(1, 8, 64), where="", inputs=INPUTS):
        project.write("kernels.py", KERNELS.format(blocks=list(blocks), where=where, inputs=inputs))

    project.write("fill.c", SOURCE)
    return declare


def exported(project, **environment):
    ran = project.tunewell("export", "kernels.py:fill", "-o", "fill.h", **environment)
    assert ran.status == 0, ran.err
    return int((project.folder / "fill.h").read_text().partition("#define BLOCK ")[2].split()[0]), ran.err


def explained(project, n, *words):
    return project.tunewell("explain", "kernels.py:fill", "--problem", f"n={n}", *words)


@pytest.mark.parametrize("inputs", [INPUTS, ""])
def test_explain_names_what_a_call_runs_and_export_what_has_never_failed(project, declare, inputs):
    declare(inputs=inputs)
    assert (project.python(CALL, 1024)["value"], exported(project)) == ([64], (64, ""))
    assert project.python(CALL, 1000, 1024)["value"] == [8, 64]

    there, here = explained(project, 1000, "--json").json, explained(project, 1024, "--json").json
    assert (there["config"], there["failed_checks"], here["config"]) == ({"BLOCK": 8}, [], {"BLOCK": 64})
    assert "config: failed its check for n=1000" in there["near_misses"][0]["differences"][0]
    assert here["failed_checks"][0]["sizes"]["n"] == 1000
    assert "another kind of call, this config failed its check for n=1000" in explained(project, 1024).out
    block, warning = exported(project)
    assert block == 8 and "BLOCK=64 failed its check for n=1000" in warning


def test_a_buckets_winner_is_not_exported_if_the_search_of_another_found_it_wrong(project, declare):
    declare()
    assert project.python(CALL, 1024, 2000)["value"] == [64, 8]
    block, warning = exported(project)
    assert block == 8 and "BLOCK=64 was wrong in the search for n=2000" in warning


def test_a_constraint_that_avoids_the_failure_lets_the_winner_be_exported(project, declare):
    declare()
    assert project.python(CALL, 1024, 1000)["value"] == [64, 8]
    declare(where=", where=['n % BLOCK == 0']")
    assert (project.python(CALL, 1024)["value"], exported(project)) == ([64], (64, ""))


def test_no_header_is_written_if_every_stored_config_has_failed(project, declare):
    declare(blocks=[8, 64])
    project.python(CALL, 1024)
    assert "known to be wrong" in project.python(CALL, 1001, TUNEWELL_MODE="serve").err
    ran = project.tunewell("export", "kernels.py:fill", "-o", "fill.h", "--problem", "n=1024")
    assert ran.status == 2 and "failed its check for n=1001" in ran.err
    assert not (project.folder / "fill.h").exists()


def test_only_a_standing_fault_of_todays_kernel_counts(project, declare):
    declare()
    project.python(CALL, 1024, 1000)
    home = open_database(project.home)
    records = [*home.decisions(), *home.measurements()]
    [failure] = [each for each in records if is_check(each) and each.status != "ok"]
    records.remove(failure)
    cases = {
        "other bits": [failure._replace(notes={**failure.notes, "reproducible": True})],
        "other standard": [failure._replace(notes={**failure.notes, "standard": "older"})],
        "other source": [failure._replace(build=failure.build._replace(source="older"))],
        "passed since": [failure, failure._replace(status="ok", taken="9999")],
        "standing": [failure],
    }
    stores = {name: written(project.folder / f"{name}.json", records + more) for name, more in cases.items()}
    blocks = {name: exported(project, TUNEWELL_STORE=store)[0] for name, store in stores.items()}
    assert blocks == dict.fromkeys(cases, 64) | {"standing": 8}
