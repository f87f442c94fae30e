"""The rungs: each offers configs for a call, best first. Whether one may run is for the resolver to say."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence

from tunewell.catalog.layers import Layer
from tunewell.core.device import label_names
from tunewell.core.domain import Point
from tunewell.core.records import Config, Measurement, StoredDecision, canonical, latest
from tunewell.lookup.history import History
from tunewell.solvers.configs import Configs, Offer

_MOST_NEIGHBOURS = 1000  # on one device
_NEIGHBOURS_WITH_RUNNERS_UP = 3
TUNING_MODES = "tune", "background"  # These search where no stored decision stands.

# The key and the store of each problem that this process has tuned again in mode `retune`.
retuned: set[tuple[str, object]] = set()


def valid(
    offers: Iterable[Offer], configs: Configs, history: History, distrusted: Collection[str] = ()
) -> Iterator[tuple[Offer, Point]]:
    """Those in today's space that meet its constraints here, and that no search found to be wrong."""
    seen = set()
    for offer in offers:
        if (point := configs.domain.valid_point(offer.config)) is not None and point not in seen:
            seen.add(point)
            if canonical(offer.config) not in distrusted and not history.rules_out(offer.config, configs):
                yield offer, point


def decided(configs: Configs, history: History) -> Iterator[Offer]:
    """As much of the `stored` rung as the mode accepts."""
    catalog = history.catalog
    if catalog.options.mode != "retune":
        yield from (each for each in stored(history, catalog.layers) if stands(each, configs, history))
    elif (configs.key, catalog.store.path) in retuned:
        yield from (each._replace(origin="tuned") for each in stored(history, [catalog.store]))


def stands(offer: Offer, configs: Configs, history: History) -> bool:
    """Where tuning is allowed, a decision is not kept if its winner has failed since, or had few rivals."""
    assert offer.decision is not None
    return history.catalog.options.mode not in TUNING_MODES or not (
        history.rules_out(offer.decision.config, configs) or is_too_narrow(offer.decision, configs)
    )


def is_too_narrow(decision: StoredDecision, configs: Configs) -> bool:
    """Whether its search left configs out to be reproducible, which this call does not ask for."""
    return bool(decision.note("reproducible", dict).get("left_out")) and not configs.is_reproducible


def stored(history: History, layers: Sequence[Layer]) -> Iterator[Offer]:
    """Each exact decision, and after it the other configs that its search found to work."""
    for layer in layers:
        for decision in history.decisions(layer):
            if history.is_exact(layer, decision):
                offer = Offer(
                    decision.config,
                    "stored",
                    layer.path,
                    decision.time_ms,
                    decision,
                    history.is_bundle(layer),
                )
                yield offer
                for config, time_ms in _runners_up(decision, history.trials_of(decision.build)):
                    yield offer._replace(config=config, time_ms=time_ms)


def inherited(configs: Configs, history: History) -> Iterator[Offer]:
    """The same problem on this device, under another build or space, or under a label that fits it."""
    found = [
        (layer, decision)
        for layer in history.catalog.layers
        for decision in history.decisions(layer, on_any_device=True)
        if label_names(decision.device, configs.device) and not history.is_exact(layer, decision)
    ]
    for layer, decision in found:
        yield Offer(decision.config, "inherited", layer.path, decision=decision)
    for layer, decision in found:
        for config, _ in _runners_up(decision, history.trials(layer, decision.device)):
            yield Offer(config, "inherited", layer.path, decision=decision)


def stand_in(configs: Configs, history: History) -> list[Offer]:
    """With the option `inherit`, the one inherited config that may stand in for a search."""
    options = history.catalog.options
    offers = inherited(configs, history) if options.inherit and options.mode in TUNING_MODES else ()
    return [offer for offer, _ in itertools.islice(valid(offers, configs, history), 1)]


def predicted(configs: Configs, history: History) -> Iterator[Offer]:
    from tunewell.lookup.selectors import abstention, models_for, ranking

    for path, model in models_for(history):
        if abstention(configs, history, model) is None:
            yield from (Offer(config, "predicted", path) for config in ranking(configs, model))
            return


def predicted_elsewhere(configs: Configs, history: History) -> Iterator[Offer]:
    """What a selector of another device would pick. That is too unsure to serve, but can start a search."""
    from tunewell.lookup.selectors import knows_only_other_devices, models_for, ranking

    for path, model in models_for(history):
        if knows_only_other_devices(configs, model):
            yield from (Offer(config, "predicted", path) for config in ranking(configs, model))
        return


def nearest(configs: Configs, history: History) -> Iterator[Offer]:
    from tunewell.lookup.neighbours import Neighbourhood

    for neighbours in Neighbourhood.around(configs, history.catalog).by_device(history.problem):
        for rank, (layer, decision) in enumerate(itertools.islice(neighbours, _MOST_NEIGHBOURS)):
            yield Offer(decision.config, "nearest", layer.path, decision=decision)
            if rank < _NEIGHBOURS_WITH_RUNNERS_UP:
                measured = layer.measurements(configs.name, decision.device, decision.problem)
                for config, _ in _runners_up(decision, measured):
                    yield Offer(config, "nearest", layer.path, decision=decision)


def default(configs: Configs) -> Iterator[Offer]:
    return (Offer(configs.stored(point), "default") for point in configs.in_order())


GUESSING = inherited, predicted, nearest


def guesses(configs: Configs, history: History) -> Iterator[Offer]:
    """Every rung below `stored`, in order."""
    for rung in GUESSING:
        yield from rung(configs, history)
    yield from default(configs)


def distrusted(configs: Configs, history: History) -> set[str]:
    """The configs that are no good guess, since they were wrong for another problem or by another's word."""
    from tunewell.lookup.neighbours import Neighbourhood

    return Neighbourhood.around(configs, history.catalog).rejected | history.reported_wrong()


def baselines(configs: Configs, history: History) -> Iterator[Point]:
    """What other configs may be compared with: the `default` rung, less those that failed a search."""
    failed = {canonical(each.config) for each in latest(history.current_trials()) if each.status != "ok"}
    return (point for point in configs.in_order() if canonical(configs.stored(point)) not in failed)


def _runners_up(decision: StoredDecision, measured: Sequence[Measurement]) -> Iterator[tuple[Config, float]]:
    tried = latest(each for each in measured if each.build == decision.build)
    timed = [(each.config, each.time_ms) for each in tried if each.status == "ok" and each.time_ms]
    # A file of decisions alone still names some that work.
    known = {canonical(each.config) for each in tried}
    timed += [pair for pair in decision.alternatives if canonical(pair[0]) not in known]
    winner = canonical(decision.config)
    return (
        pair
        for pair in sorted(timed, key=lambda pair: (pair[1], canonical(pair[0])))
        if canonical(pair[0]) != winner
    )
