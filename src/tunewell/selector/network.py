"""Fits the towers with PyTorch. All members train side by side, each on its own share of the contests."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import silu

from tunewell.selector.examples import CLOSE, REGRET_OF_FAILURE, Examples, Indices
from tunewell.selector.features import Floats, Raw, waste
from tunewell.selector.model_file import Layer, Weights
from tunewell.selector.plan import Plan
from tunewell.selector.towers import distinct_tiles

_WORST_REGRET = 2.0
_WEIGHT_OF_ORDER = 0.1
_PADDING_GAIN = 10.0
_ABSENT = -1e9
_ORTHOGONAL_RATE = 0.02


class Inputs(NamedTuple):
    problems: Floats  # a row for each contest
    sizes: Raw
    candidates: Floats  # a row for each config
    tiles: Raw


def fit(
    examples: Examples,
    inputs: Inputs,
    plan: Plan,
    sees: NDArray[np.bool_],
    seed: int,
    progress: Callable[[int, int], None],
) -> Callable[[slice], Weights]:
    """`sees` says which contests each member learns from. The result gives the weights of some members."""
    random = np.random.default_rng(seed)
    network = _Network(inputs, plan, len(sees), random)
    optimiser = _Optimiser(network, plan)
    shares = torch.from_numpy(sees.astype(np.float32))
    with _arithmetic(plan.threads):
        for step, contests in enumerate(_batches(len(examples.device_of), plan, random)):
            entries, present = _some_entries(examples, contests, plan.entries, random)
            scores = network.scores(contests, examples.config_of[entries])
            losses = _losses(scores, torch.from_numpy(examples.regrets[entries]), torch.from_numpy(present))
            torch.autograd.backward((losses * shares[:, contests]).mean(1).sum())
            optimiser.step(min((step + 1) / (0.03 * plan.steps), 1.0, (1 - step / plan.steps) / 0.7))
            progress(step + 1, plan.steps)
    return network.weights


@contextlib.contextmanager
def _arithmetic(most_threads: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(min(before, most_threads))
    torch.set_flush_denormal(True)  # Tiny chances would otherwise slow every step down.
    try:
        yield
    finally:
        torch.set_flush_denormal(False)
        torch.set_num_threads(before)


def _losses(scores: Tensor, regrets: Tensor, present: Tensor) -> Tensor:
    """For each member and contest. Times enter as ratios, so slow problems count no more than fast ones."""
    regrets = regrets.clamp(max=REGRET_OF_FAILURE)
    absent = ~present * _ABSENT
    log_chances = torch.log_softmax(scores + absent, 2)
    # The regret to be expected of a pick is the aim, but alone it stalls on a candidate that it has given up.
    expected = (log_chances.exp() * (regrets.clamp(max=_WORST_REGRET) / CLOSE)).sum(2)
    surprise = -(log_chances * torch.softmax(absent - regrets / CLOSE, 1)).sum(2)
    # This orders the slow candidates too, for when the fast ones are not valid.
    share = present / present.sum(1, keepdim=True)
    errors = scores + torch.log(CLOSE + regrets)
    disorder = (errors.square() * share).sum(2) - (errors * share).sum(2).square()
    return expected + surprise + _WEIGHT_OF_ORDER * disorder


def _batches(count: int, plan: Plan, random: np.random.Generator) -> Iterator[Indices]:
    passes = math.ceil(plan.steps * plan.contests / count)
    order = np.concatenate([random.permutation(count) for _ in range(passes)])
    return iter(order[: plan.steps * plan.contests].reshape(plan.steps, plan.contests))


def _some_entries(
    examples: Examples, contests: Indices, most: int, random: np.random.Generator
) -> tuple[Indices, NDArray[np.bool_]]:
    """A row of entries for each contest. Of a longer one, the fastest few and a sample of the rest."""
    starts = examples.starts[contests, None]
    lengths = examples.starts[contests + 1, None] - starts
    places = np.arange(min(most, lengths.max()))
    if lengths.max() > most:
        fastest = most // 3
        sampled = fastest + (places - fastest + random.random((len(contests), most))) * (
            (lengths - fastest) / (most - fastest)
        )
        places = np.where((lengths > most) & (places >= fastest), sampled.astype(np.intp), places)
    return starts + np.minimum(places, lengths - 1), places < lengths


class _Tower:
    def __init__(
        self,
        inputs: Floats,
        widths: Sequence[int],
        members: int,
        gains: tuple[float, float],
        random: np.random.Generator,
    ) -> None:
        self._mean = inputs.mean(0, dtype=np.float64).astype(np.float32)
        self._inputs = inputs
        self.layers: list[tuple[Tensor, Tensor]] = []
        for depth, (before, after) in enumerate(zip((inputs.shape[1], *widths), widths, strict=False)):
            gain = gains[0] if depth == 0 else gains[1] if depth == len(widths) - 1 else 1.0
            weight = random.normal(0, gain / math.sqrt(before or 1), (members, before, after))
            self.layers.append((_parameter(weight), _parameter(np.zeros((members, 1, after)))))

    def embed(self, rows: Indices) -> Tensor:
        (weight, bias), *between, last = self.layers
        hidden = torch.from_numpy(self._inputs[rows] - self._mean).expand(len(bias), -1, -1)
        hidden = silu(torch.baddbmm(bias, hidden, weight))
        for weight, bias in between:
            hidden = hidden + silu(torch.baddbmm(bias, hidden, weight))
        return torch.baddbmm(last[1], hidden, last[0])

    def of(self, members: slice) -> list[Layer]:
        """Layers that take inputs as they are, without centring."""
        first, *rest = [Layer(*(part.detach().numpy()[members] for part in layer)) for layer in self.layers]
        return [Layer(first.weight, first.bias - self._mean[None] @ first.weight), *rest]


class _Network:
    def __init__(self, inputs: Inputs, plan: Plan, members: int, random: np.random.Generator) -> None:
        self.problem = _Tower(inputs.problems, plan.problem_widths, members, (1.0, 0.3), random)
        self.candidate = _Tower(inputs.candidates, plan.candidate_widths, members, (2.0, 1.0), random)
        self.padding = _parameter(np.zeros((members, inputs.sizes.shape[1], inputs.tiles.shape[1])))
        self._inputs = inputs
        self._tiles, self._tile_fields, tile_of = distinct_tiles(inputs.tiles)
        self._has_tile = torch.zeros(len(inputs.tiles), len(self._tiles))
        self._has_tile.scatter_(1, torch.from_numpy(tile_of.T.copy()), 1.0)

    def scores(self, contests: Indices, configs: Indices) -> Tensor:
        """For each member, contest, and config in that contest's row of `configs`."""
        distinct, places = np.unique(configs, return_inverse=True)
        scores = self.problem.embed(contests) @ self.candidate.embed(distinct).mT
        if self.padding.numel():
            wasted = torch.from_numpy(waste(self._inputs.sizes[contests, :, None], self._tiles)).float()
            by_tile = torch.einsum(
                "mst,cst->mct", self.padding[:, :, self._tile_fields] * _PADDING_GAIN, wasted
            )
            scores = scores + by_tile @ self._has_tile[distinct].T
        return scores.gather(2, torch.from_numpy(places.reshape(configs.shape)).expand(len(scores), -1, -1))

    def weights(self, members: slice) -> Weights:
        padding = self.padding.detach().numpy()[members].mean(0) * _PADDING_GAIN
        return Weights(self.problem.of(members), self.candidate.of(members), padding, None)


class _Optimiser:
    """AdamW; and for wide hidden layers, orthogonalised momentum (Muon), which learns more from each step."""

    def __init__(self, network: _Network, plan: Plan) -> None:
        self._plan = plan
        hidden = [weight for weight, _ in network.problem.layers[1:-1] if weight.shape[-1] >= 128]
        self._momenta = [(weight, torch.zeros_like(weight)) for weight in hidden]
        layers = (*network.problem.layers, *network.candidate.layers, (network.padding,))
        others = [part for layer in layers for part in layer if not any(part is weight for weight in hidden)]
        self._adam = torch.optim.AdamW(others, betas=(0.9, 0.99), weight_decay=plan.decay, fused=True)

    def step(self, pace: float) -> None:
        self._adam.param_groups[0]["lr"] = self._plan.rate * pace
        self._adam.step()
        self._adam.zero_grad()
        with torch.no_grad():
            for weight, momentum in self._momenta:
                assert weight.grad is not None
                update = _orthogonalised(weight.grad.lerp(momentum.lerp_(weight.grad, 0.05), 0.95))
                rate = _ORTHOGONAL_RATE * pace
                weight.mul_(1 - rate * self._plan.decay).sub_(update, alpha=rate)
                weight.grad = None


def _orthogonalised(matrices: Tensor) -> Tensor:
    """Newton-Schulz steps, which bring every singular value near one."""
    matrices = matrices / (matrices.square().sum((1, 2), keepdim=True).sqrt() + 1e-12)
    for _ in range(4):
        gram = matrices @ matrices.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=3.4445)
    return matrices


def _parameter(values: Raw) -> Tensor:
    return torch.tensor(values, dtype=torch.float32, requires_grad=True)
