import os
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tunewell as tw
from tunewell.core.device import cpu_device, current_key, device_of_key, label_names, stored_keys

GIB = 1 << 30
H100 = tw.Device("cuda", "NVIDIA H100 80GB HBM3", "sm_90", 80 * GIB, 132)


def test_each_part_tells_devices_apart_and_a_few_megabytes_do_not():
    changes = [
        {},
        {"name": "NVIDIA H800 80GB HBM3"},
        {"arch": "sm_90a"},
        {"memory": 94 * GIB},
        {"units": 114},
        {"runtime": "opencl"},
    ]
    changes += [{"arch": arch} for arch in ("gfx942:xnack+", "gfx942:xnack-")]
    changes += [
        {"name": name}
        for name in ("昇腾", "寒武纪", "Xeon 8480", "Xeon 8480+", "x" * 300 + "1", "x" * 300 + "2")
    ]
    assert len({H100._replace(**change).key for change in changes}) == len(changes)
    assert (
        H100._replace(memory=80 * GIB - 450_000_000).key == H100.key == "cuda-h100_80gb_hbm3-sm_90-80GiB-132u"
    )


@pytest.mark.parametrize(
    "names",
    [
        ("Intel(R) Xeon(R) Gold 6148 CPU @ 2.40GHz", "Intel Xeon Gold 6148", "INTEL(R) XEON(R) GOLD 6148"),
        ("AMD EPYC 7763 64-Core Processor", "AMD EPYC 7763"),
        ("AMD Instinct MI300X", "AMD_Instinct_MI300X", "MI300X"),
        ("NVIDIA GeForce RTX 4090", "GeForce RTX4090"),
    ],
)
def test_f24_spellings_of_one_name_share_a_key(names):
    assert len({H100._replace(name=name).key for name in names}) == 1


@settings(derandomize=True)
@given(st.text(), st.text(), st.text(), st.integers(0, 2**50), st.integers(0, 10**6))
def test_a_key_is_one_safe_path_segment_that_reads_back(runtime, name, arch, memory, units):
    key = tw.Device(runtime, name, arch, memory, units).key
    assert re.fullmatch(r"[A-Za-z0-9_-]{1,240}", key)
    assert device_of_key(key).units == units


@pytest.mark.parametrize(
    ("reported", "sold_as"),
    [
        ((39.39, 39.56), 40),  # A100
        ((79.1, 79.65), 80),  # H100
        ((21.95, 22.2, 23.7), 24),  # L4, with error correction and without
        ((44.39, 44.53, 47.5), 48),  # L40S
        ((139.4, 140.4), 144),  # H200
        ((191.45, 192, 192.1), 192),  # MI300X
        ((7.49, 7.79), 8),
        ((11.49, 11.76), 12),
    ],
)
def test_a_card_has_one_key_whatever_its_driver_keeps_for_itself(reported, sold_as):
    assert {H100._replace(memory=int(gib * GIB)).key for gib in reported} == {
        f"cuda-h100_80gb_hbm3-sm_90-{sold_as}GiB-132u"
    }


@settings(derandomize=True)
@given(st.sampled_from(["cuda", "hip", "opencl", "cpu"]), st.integers(0, 2**40))
def test_the_key_of_the_first_release_leads_to_today_s(runtime, memory):
    key = H100._replace(runtime=runtime, memory=memory).key
    former = f"{runtime}-h100_80gb_hbm3-sm_90-{(memory + GIB // 2) // GIB}GiB-132u"
    assert former in stored_keys(key) and label_names(former, key) and stored_keys(key)[0] == key
    assert {current_key(each) for each in stored_keys(key)} == {key} == {device_of_key(former).key}
    assert runtime != "cpu" or stored_keys(key) == (former,)


def test_labels():
    mi250 = tw.Device("hip", "AMD Instinct MI250X", "gfx90a:sramecc+:xnack-", 64 * GIB, 110).key
    assert all(
        label_names(label, mi250) for label in ("MI250X", "gfx90a", "gfx90a6e", "gfx90a:xnack-", mi250)
    )
    assert not any(
        label_names(label, mi250) for label in ("", "MI250", "AMD", "gfx90a68", "gfx908", H100.key)
    )


@pytest.mark.parametrize(
    ("files", "units"),
    [
        ({}, 16),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "max 100000"}, 16),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "250000 100000"}, 3),
        ({"proc/self/cgroup": "0::/pod/task", "sys/fs/cgroup/pod/cpu.max": "400000 100000"}, 4),
        (
            {
                "proc/self/cgroup": "3:cpu,cpuacct:/docker/1",
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "50000",
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
            },
            1,
        ),
        (
            {
                "proc/self/cgroup": "3:cpu:/",
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1",
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
            },
            16,
        ),
    ],
)
def test_a_container_s_quota_counts(tmp_path, files, units):
    for name, text in (
        files | {"proc/cpuinfo": "model name\t: AMD EPYC\ncpu family\t: 25\nmodel\t: 1\n\n"}
    ).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert re.fullmatch(rf"cpu-epyc-\w+_f25m1-\d+GiB-{units}u", cpu_device(tmp_path, 16).key)


def test_affinity_counts_but_not_which_core(project):
    code = """
        os.sched_setaffinity(0, [int(sys.argv[1])])
        from tunewell.core.device import host_device
        say(host_device().key)
    """
    cpus = sorted(os.sched_getaffinity(0))
    keys = {project.python(code, cpu)["value"] for cpu in (cpus[0], cpus[-1])}
    assert len(keys) == 1 and keys.pop().endswith("-1u")
