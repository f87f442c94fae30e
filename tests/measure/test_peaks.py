import pytest
from fake_clock import spend
from projects import pacer

import tunewell as tw
from tunewell.backends.protocol import Probes
from tunewell.catalog.open import open_database
from tunewell.core.device import host_device
from tunewell.measure.peaks import PeakCache, roofline

HERE = host_device().key


def peaks(gflops=100.0, memory=10.0):
    levels = [
        {"level": "L1", "bytes": 1000, "gb_per_s": 500.0},
        {"level": "memory", "bytes": None, "gb_per_s": memory},
    ]
    return {"gflops": {"float32": gflops, "float64": gflops / 2}, "bandwidth": levels}


def measured(home, found, version=1, device=HERE):
    return PeakCache(home, Probes(version, found if callable(found) else lambda shelf: found)).measured(
        device, None
    )


def test_the_roofline_takes_the_dtype_s_peak_and_the_level_that_the_data_fits_in():
    assert roofline(peaks(), 1e8, 1e6, "float32", 1e6) == (1.0, "arithmetic")
    assert roofline(peaks(), 1e8, 1e6, "float64", 1e6) == (2.0, "arithmetic")
    assert roofline(peaks(), 1e8, 1e9, "float32", 1e6) == (100.0, "memory")
    assert roofline(peaks(), 1e8, 1e9, "float32", 1000) == (2.0, "memory")


def test_peaks_are_measured_once_and_of_two_at_once_the_first_stays(home):
    def slower_process(shelf):
        measured(home, peaks(1))
        return peaks(2)

    assert measured(home, slower_process) == measured(home, peaks(3)) == peaks(1)
    assert measured(home, peaks(4), device="cpu-other") == peaks(4)


def test_only_this_version_s_entries_of_earlier_probes_are_dropped_once_in_a_process(home):
    kept = [
        f"{tw.__version__}/cpu-a.probe3.jsonl",
        f"{tw.__version__}/cpu-a.probe4.jsonl",
        f"{tw.__version__}/cuda-a.probe1.jsonl",
        "9.9/cpu-a.probe1.jsonl",
    ]
    dropped = [f"{tw.__version__}/cpu-a.probe2.jsonl", f"{tw.__version__}/cpu-b.jsonl"]
    (home / "peaks" / tw.__version__).mkdir(parents=True), (home / "peaks/9.9").mkdir()
    for expected in kept, kept + dropped:
        for name in kept + dropped:
            (home / "peaks" / name).write_text("")
        assert PeakCache(home, Probes(3, None)).known(HERE) is None
        assert [name for name in kept + dropped if (home / "peaks" / name).exists()] == expected


def test_with_no_writable_home_they_live_in_memory_and_a_damaged_file_is_measured_again(home, tmp_path):
    (tmp_path / "file").write_text("")
    with pytest.warns(UserWarning, match="TUNEWELL_HOME"):
        assert measured(tmp_path / "file", peaks(1)) == measured(tmp_path / "file", peaks(2)) == peaks(1)
    measured(home, peaks(1))
    next(home.rglob("*.jsonl")).write_text("{")
    with pytest.warns(UserWarning, match="damaged"):
        assert measured(home, peaks(2)) == measured(home, peaks(3)) == peaks(2)


@pytest.fixture
def exact(home):
    """A kernel that takes MS milliseconds, on a device that does 1e8 flops in one."""
    measured(home, peaks())

    def function(*, MS):
        spend(MS)

    return lambda flops, **options: tw.Kernel(
        "k",
        tw.Python(function),
        space=tw.Space({"MS": [4, 1.5, 1.02, 3, 1]}),
        work=lambda problem: (flops, 8),
        **options,
    )


def test_a_search_stops_within_noise_of_the_limit_and_shows_its_share(exact, project):
    decision = exact(1e8).tune()
    assert (decision.config, len(decision.measurements), decision.stopped) == (
        {"MS": 1.02},
        3,
        "came within noise of the device's limit",
    )
    assert "98%, arithmetic-bound" in project.tunewell("show").out
    assert len(exact(1e8, budget="all").tune().measurements) == len(exact(5e7).tune().measurements) == 5


def test_work_that_cannot_be_true_does_not_stop_the_search(exact):
    with pytest.warns(UserWarning, match="Check that `work`"):
        assert exact(1e10).tune().config == {"MS": 1}


def test_peaks_travel_with_decisions_and_choose_the_nearest_device(home, tmp_path, monkeypatch):
    def become(name, gflops):
        part = tw.Device("cpu", name, "x", 1 << 30, 2)._replace(units={"a": 3, "b": 8, "c": 2}[name])
        monkeypatch.setattr("tunewell.core.call.host_device", lambda: part)
        tw.configure(home=tmp_path / name, store=home)
        return gflops and measured(tmp_path / name, peaks(gflops, gflops / 10), device=part.key)

    for name, gflops, cost in ("a", 2000, 9), ("b", 110, 4):
        become(name, gflops)
        pacer([cost]).resolve(1)
    assert sorted(each.notes["peaks"] for each in open_database(home).decisions()) == [[110, 11], [2000, 200]]
    become("c", None)
    assert pacer(mode="serve").resolve(1).config == {"COST": 9}
    become("c", 100)
    assert pacer(mode="serve").resolve(1).config == {"COST": 4}
