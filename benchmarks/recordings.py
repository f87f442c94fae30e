"""Fully measured GPU spaces from ../shared, in which a trial is a look-up."""

import csv
import functools
import gzip

from harness import SHARED

from tunewell.core.space import Space

# Each file, and the column that tells its tasks apart.
CONVOLUTION = "search/convolution.csv.gz", "device"
DEDISPERSION = "search/dedispersion.csv.gz", "device"
MOE = "selection/triton_moe.csv.gz", "problem.num_tokens"

ARE_PRESENT = (SHARED / "data" / "search").is_dir()
SKIPPED = f"Skipped: the recorded measurements are not in {SHARED / 'data'}."


class Recording:
    """One kernel's configs, and each task's time for every one of them."""

    def __init__(self, path, task_column):
        self.tasks = {}
        with gzip.open(SHARED / "data" / path, "rt", encoding="utf-8") as file:
            for row in csv.DictReader(file):
                config = {name[7:]: int(cell) for name, cell in row.items() if name.startswith("config.")}
                times = self.tasks.setdefault(row[task_column], {})
                times[tuple(config.values())] = float(row["time_ms"]) if row["status"] == "ok" else None
        self.configs = {values: dict(zip(config, values, strict=True)) for values in times}
        self.space = Space.of(self.configs.values())

    def objective(self, task):
        return lambda config: self.tasks[task].get(tuple(config.values()))

    def others(self, task):
        return [other for other in self.tasks if other != task]

    def prior(self, task, change=list):
        times = self.tasks[task]
        return list(zip(map(self.configs.get, times), change(list(times.values())), strict=True))


load = functools.cache(Recording)
