"""Adds the records of every home under a folder to one database: `save_timings.py FOLDER DATABASE`."""

import sys
from pathlib import Path

from tunewell.catalog.open import open_database, open_store
from tunewell.store.folder import MARKER

if __name__ == "__main__":
    store = open_store(sys.argv[2])
    for marker in sorted(Path(sys.argv[1]).rglob(MARKER)):
        home = open_database(marker.parent)
        store.add(home.measurements())
        for decision in home.decisions():
            store.publish(decision)
    print(f"{sum(1 for _ in store.measurements()):,} measurements")
