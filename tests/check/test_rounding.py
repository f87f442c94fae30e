"""The tolerance fits the arithmetic."""

import numpy as np
import pytest
import torch
from projects import statuses

import tunewell as tw


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def verdicts(ways, *arguments, **keywords):
    """The first way is the reference."""
    kernel = tw.Kernel(
        "k",
        tw.Python(lambda *args, WAY: ways[WAY](*args), outputs=[]),
        space=tw.Space({"WAY": range(len(ways))}),
        reference=lambda *args: {"return": ways[0](*args)},
        **keywords,
    )
    return [each == "ok" for _, each in sorted(statuses(kernel.tune(*arguments), "WAY").items())]


def tf32(x):
    return (x.view(torch.int32) & -8192).view(torch.float32)


def bf16(x):
    return x.bfloat16().float()


@pytest.mark.parametrize("data", [normal, lambda *shape, seed: normal(*shape, seed=seed).abs()])
def test_rounded_operands_pass_and_a_missing_term_or_three_percent_does_not(data):
    ways = [
        lambda a, b: (a.double() @ b.double()).float(),
        lambda a, b: tf32(a) @ tf32(b),
        lambda a, b: bf16(a) @ bf16(b),
        lambda a, b: bf16(a[:, 1:]) @ bf16(b[1:]),
        lambda a, b: a[:, 1:] @ b[1:],
        lambda a, b: 1.03 * a @ b,
        lambda a, b: 1.002 * a @ b,
    ]
    assert verdicts(ways, data(48, 1024, seed=1), data(1024, 48, seed=2)) == [True] * 3 + [False] * 4


def test_rounding_on_the_way_passes_and_a_given_tolerance_is_exact():
    ways = [
        lambda s, v: s.softmax(1) @ v,
        lambda s, v: bf16(s.softmax(1)) @ v,
        lambda s, v: bf16(s.softmax(1))[:, 1:] @ v[1:],
    ]
    assert verdicts(ways, normal(64, 200), normal(200, 32)) == [True, True, False]
    assert verdicts(ways, normal(64, 200), normal(200, 32), check=tw.Tolerance(1e-4)) == [True, False, False]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("seed", range(3))
def test_a_sum_near_zero_passes_in_any_order(dtype, seed):
    x = normal(4096, seed=seed).to(dtype)
    ways = [
        torch.sum,
        lambda x: x.view(-1, 64).sum(0).sum(),
        lambda x: x.flip(0).sum(),
        lambda x: x[1:].sum(),
    ]
    assert verdicts(ways, x - x.mean()) == [True, True, True, False]


def test_a_double_is_not_excused_for_a_floats_rounding():
    assert verdicts([torch.exp, lambda x: x.float().exp().double()], normal(99).double()) == [True, False]


def test_a_neighbours_value_is_no_rounding_however_smooth_the_data():
    ways = [lambda x: x * 2, lambda x: torch.cat([x[:-1], x[-2:-1]]) * 2]
    assert verdicts(ways, torch.arange(1000.0, 2000.0)) == [True, False]


@pytest.mark.parametrize("fill", [-1e4, -1e9, np.finfo(np.float32).min, -np.inf])
@pytest.mark.parametrize("is_added", [False, True])
def test_a_mask_does_not_widen_the_tolerance(fill, is_added):
    kept = normal(64, 64, seed=1) > 1

    def masked(x):
        return x + torch.where(kept, 0, float(fill)) if is_added else torch.where(kept, x, float(fill))

    assert verdicts([masked, lambda x: masked(x * 1.03)], normal(64, 64)) == [True, False]


@pytest.mark.parametrize("rubbish", [1e30, 1e-40, np.nan])
def test_rubbish_in_the_unwritten_part_neither_widens_nor_narrows_it(rubbish):
    def head(x, y, *, FACTOR):
        y[:9] = x * np.float32(FACTOR) + np.float32(FACTOR - 1)

    y = (rubbish * np.arange(1, 100_000)).astype(np.float32)
    kernel = tw.Kernel("k", tw.Python(head, outputs=["y"]), space=tw.Space({"FACTOR": [1, 1.00001, 1.03]}))
    found = statuses(kernel.resolve(np.arange(9, dtype=np.float32), y), "FACTOR")
    assert found == {1: "ok", 1.00001: "ok", 1.03: "wrong_result"}


@pytest.mark.parametrize("name", ["e4m3fn", "e5m2", "e4m3fnuz", "e8m0fnu"])
def test_neighbouring_8_bit_floats_pass(name):
    def stepped(steps):
        return lambda x: (x.to(getattr(torch, f"float8_{name}")).view(torch.uint8) + steps).view(
            getattr(torch, f"float8_{name}")
        )

    assert verdicts([stepped(0), stepped(1), stepped(3)], 1 + normal(64).abs()) == [True, True, False]


def test_packed_4_bit_floats():
    def packed(steps):
        return lambda x: (x.view(torch.uint8) % 4 + 16 + steps).view(torch.float4_e2m1fn_x2)

    x = torch.arange(64, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    assert verdicts([packed(0), packed(1), packed(3), packed(48)], x) == [True, True, False, False]
