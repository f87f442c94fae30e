"""`tunewell train`: fits a selector, and prints its held-out score beside the simple rules."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tunewell.catalog.open import open_database
from tunewell.cli.common import (
    DatabaseArgument,
    DeviceOption,
    JsonOption,
    KernelOption,
    default_database,
    print_json,
    print_table,
    say,
    tell,
)
from tunewell.core.device import host_device
from tunewell.core.errors import Error, FormatError, NewerFormat
from tunewell.core.files import write_whole
from tunewell.core.options import current_options
from tunewell.formats.input_file import strictly

if TYPE_CHECKING:
    from tunewell.selector.examples import Examples
    from tunewell.selector.model_file import DeviceRecord

_RULES = {"model": "model", "nearest": "nearest", "single_best": "single best"}


def train(
    database: DatabaseArgument = None,
    output: Annotated[
        Path | None,
        typer.Option("-o", "--output", metavar="MODEL", help="Default: in home, where `serve` finds it."),
    ] = None,
    kernel: KernelOption = None,
    device: DeviceOption = None,
    seed: Annotated[
        int | None, typer.Option(min=0, help="The same data and seed give the same model.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Fit a selector, which picks a config for an untuned problem without timing any.

    Each kernel gets one model, for all the devices that measured it. Its score on held-out problems is
    printed beside those of the nearest problem's config and the single best config.

    Example: tunewell train results.db --kernel matmul -o matmul.safetensors
    """
    from tunewell.selector import trainer

    trainer.require_torch()
    path = database or default_database()
    if output is not None and output.exists() and path.exists() and output.samefile(path):
        raise Error(f"{output} is the database itself. Give -o another name, such as model.safetensors.")
    seed = current_options().seed if seed is None else seed
    rows: list[dict[str, Any]] = []
    for examples in _examples(path, kernel, device, only_one=output is not None):
        target = output or _place_in_home(examples.kernel)
        _require_replaceable(target, is_named=output is not None)
        with _progress(examples.kernel) as progress:
            trained = trainer.train(examples, seed, progress, host_device().units)
        try:
            write_whole(target, trained.data)
        except OSError as error:
            raise Error(f"Cannot write {target}: {error.strerror}. Give -o another place.") from None
        rows += [_row(examples.kernel, *each, target) for each in trained.devices.items()]
    if as_json:
        print_json(rows)
    else:
        _print_scores(rows)
    for remark in _remarks(rows, in_home=output is None):
        (tell if as_json else say)(remark)


def _examples(path: Path, kernel: str | None, device: str | None, only_one: bool) -> list[Examples]:
    from tunewell.selector.examples import TooLittleData, collect

    report = strictly(lambda fault: tell(f"warning: {fault}"))
    collectors = collect(open_database(path, kernel=kernel, device=device, report=report).measurements())
    if not collectors:
        asked = "".join(f" {word} {name}" for word, name in (("of", kernel), ("on", device)) if name)
        raise Error(
            f"Too little data to train: {path} holds no measurements{asked}, and decisions alone are not "
            "enough. Tune some problems first; `tunewell show` lists the kernels and devices that it has."
        )
    found, shortages = [], []
    for collector in collectors.values():
        try:
            found.append(collector.examples())
        except TooLittleData as error:
            shortages.append(str(error))
    if not found:
        raise Error(" ".join(shortages))
    if only_one and len(found) > 1:
        names = ", ".join(examples.kernel or "(unnamed)" for examples in found)
        raise Error(
            f"A model is for one kernel, and {path} holds several: {names}. "
            "Choose one with --kernel, or leave out -o to put a model for each in home."
        )
    for shortage in shortages:
        tell(f"warning: {shortage}")
    return found


def _place_in_home(kernel: str) -> Path:
    from tunewell.catalog.home import Home

    return Home(current_options().home).selector_path(kernel)


def _require_replaceable(target: Path, is_named: bool) -> None:
    """Before training, which takes a while."""
    from tunewell.selector.model import Model

    folder = next(parent for parent in target.absolute().parents if os.path.exists(parent))
    if os.path.isdir(target) or not folder.is_dir() or not os.access(folder, os.W_OK):
        raise Error(f"Cannot write {target}. Give -o the name of a file in a writable folder.")
    try:
        if os.path.isfile(target):
            Model.load(target)
    except NewerFormat:
        raise
    except FormatError:
        # A damaged model may be replaced.
        with open(target, "rb") as file:
            start = file.read(1 << 12)
        if is_named and start and b"tunewell-selector" not in start and target.suffix != ".safetensors":
            raise Error(
                f"{target} exists and is not a selector, so it is left alone. Give -o another name."
            ) from None


@contextlib.contextmanager
def _progress(kernel: str) -> Iterator[Callable[[int, int], None]]:
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    wanted = current_options().progress
    hidden = not (sys.stderr.isatty() if wanted is None else wanted)
    with Progress(console=Console(stderr=True), disable=hidden, refresh_per_second=4) as bar:
        task = bar.add_task(escape(f"training {kernel}"), total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def _row(kernel: str, device: str, record: DeviceRecord, target: Path) -> dict[str, Any]:
    return {
        "kernel": kernel,
        "device": device,
        "problems": record.problems,
        "held_out": record.held_out,
        **{rule: record.scores[rule]._asdict() if record.scores else None for rule in _RULES},
        "beats_nearest": record.beats_nearest,
        "path": str(target),
    }


def _print_scores(rows: list[dict[str, Any]]) -> None:
    def cells(row: dict[str, Any]) -> list[object]:
        scores = [row[rule] and "{mean:.3f} / {fifth_percentile:.2f}".format(**row[rule]) for rule in _RULES]
        return [row["kernel"], row["device"], row["problems"], row["held_out"], *scores]

    print_table(["kernel", "device", "problems", "held out", *_RULES.values()], map(cells, rows))
    say("", "Scores are best time / picked time on held-out problems: geometric mean / 5th percentile.")


def _remarks(rows: list[dict[str, Any]], in_home: bool) -> Iterator[str]:
    for row in rows:
        model, device = f"model of {row['kernel']}" if row["kernel"] else "model", row["device"]
        if not device:
            yield "Some measurements name no device, and `serve` cannot use those. Name it with --device."
        if row["model"] is None:
            yield f"The {model} saw too few problems on {device}, so `serve` will not use it there."
        elif not row["beats_nearest"]:
            where = f" on {device}" if device else ""
            yield f"The {model} loses to nearest{where}, so `serve` will not use it there."
            yield "Tune more problems, and train again."
        elif row["model"]["mean"] < row["nearest"]["mean"]:
            yield f"The {model} is level with nearest on {device}: the gap is within the scores' noise."
    if in_home and not all(row["kernel"] for row in rows):
        yield "The data names no kernel, so the model is offered to every kernel. Name one with --kernel."
    for path in dict.fromkeys(row["path"] for row in rows):
        yield f"Wrote {path}"
