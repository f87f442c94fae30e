"""The ways in which a search ends with no winner, each with its causes and its remedy."""

from __future__ import annotations

from tunewell.core.errors import Error, NoCompiler, TuningError, warn_once
from tunewell.core.records import describe
from tunewell.runtime.choosing import with_bundles_in_mind
from tunewell.runtime.request import Request
from tunewell.runtime.trials import Trials

_MOST_PYTHON_TIMEOUTS = 3
_MOST_QUOTED, _MOST_NAMED = 3, 8
_REMEDIES = {
    "compile_error": "Correct the source or its flags.",
    "slow_compile": "Raise `timeout`, which also limits a compile, or unroll less.",
    "wrong_result": "Correct the kernel or the reference. For rounding, pass `check=tw.Tolerance(...)`.",
    "crash": "Check the kernel's bounds against the arrays; `sizes=` checks their lengths for you.",
    "launch_error": "Correct the cause below. Any `outputs` must name each array that is written.",
    "timeout": (
        "Raise `timeout` if the kernel is just slow. One that waits for other ranks cannot be tuned by one "
        "of them: tune it without the barrier, and run all ranks with mode='serve' or 'strict'."
    ),
    "invalid_time": "Check the machine's clock, or that `do_bench` returns milliseconds above 0.",
}


def require_progress(request: Request, trials: Trials) -> None:
    """A kernel that waits at a barrier would otherwise use up the time limit once for every config."""
    if not trials.is_compiled and len(trials.results) == _MOST_PYTHON_TIMEOUTS:  # noqa: SIM102
        if all(each.status == "timeout" for each in trials.results.values()):
            raise nothing_worked(request, trials)


def require_agreement(request: Request, trials: Trials) -> None:
    standard = request.declaration.standard
    if standard.against != "default" or standard.is_lenient or trials.baseline is None:
        return
    ran = [each for each in trials.results.values() if each.status in ("ok", "wrong_result")]
    disagreeing = list(filter(trials.disagrees, ran))
    if len(disagreeing) > sum(each.status == "ok" for each in ran) + (trials.baseline not in trials.results):
        example = disagreeing[0]
        raise TuningError(
            f"{len(disagreeing)} of {len(ran)} configs of {request} disagree with "
            f"{describe(request.domain.config(trials.baseline))}, so nobody can tell which is right. With "
            f"{describe(example.config)}, {trials.detail(example)}. Give a `reference`; or `check=`, "
            "if the output's layout depends on the config or it has more rounding error than usual."
        )


def warn_of_left_out(request: Request, trials: Trials) -> None:
    """Where nobody has said how configs must agree, one that is left out may be right too."""
    rejected = list(filter(trials.disagrees, trials.results.values()))
    if rejected and request.declaration.standard.is_lenient and trials.baseline is not None:
        named = "; ".join(describe(each.config) for each in rejected[:_MOST_NAMED])
        more = f"; and {len(rejected) - _MOST_NAMED} more" if len(rejected) > _MOST_NAMED else ""
        warn_once(
            ("rejected", request.name),
            f"{len(rejected)} of {len(trials.results)} configs of {request} disagree with "
            f"{describe(request.domain.config(trials.baseline))}, and are left out: {named}{more}. With the "
            f"first of those, {rejected[0].notes.get('reason')}. If they are right too, give `check=` or a "
            "`reference`, and tune again with mode='retune'.",
        )


def nothing_worked(request: Request, trials: Trials) -> Error | MemoryError:
    causes: dict[str, dict[str, list[str]]] = {}
    failures = [
        (point, each.status, trials.detail(each))
        for point, each in trials.results.items()
        if each.status != "ok"
    ]
    failures += [(point, each.status, each.detail) for point, each in trials.unrecorded.items()]
    for point, status, reason in failures:
        causes.setdefault(status, {}).setdefault(str(reason), []).append(
            describe(request.domain.config(point))
        )
    if "starved" in causes:
        # It is logged, so it must not quote the caller's data.
        return MemoryError(
            next(each.reason for each in trials.unrecorded.values() if each.status == "starved")
        )
    if causes.keys() == {"no_compiler"}:
        return with_bundles_in_mind(request, NoCompiler(next(iter(causes["no_compiler"]))))
    lines = [f"No config of {request} worked, of {len(failures)} tried."]
    for status, reasons in causes.items():
        lines.append(f"{status} ({sum(map(len, reasons.values()))}). {_REMEDIES.get(status, '')}")
        for reason, configs in list(reasons.items())[:_MOST_QUOTED]:
            others = f" and {len(configs) - 1} more" if len(configs) > 1 else ""
            lines.append(f"  {configs[0]}{others}: " + reason.replace("\n", "\n    "))
    error = TuningError("\n".join(lines))
    error.__cause__ = trials.first_cause
    return error
