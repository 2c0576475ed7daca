"""The process that runs one trial: `driver SYSTEM ROUND full|quick MEASURE...`, in isolation."""

import json
import os
import sys
from pathlib import Path

from tests.bench.side_by_side.measures import MEASURES
from tests.bench.side_by_side.trial import Trial
from tests.support.isolation import require_isolation

FIGURES_FILE = "figures.json"


def main(system, round, size, *names):
    require_isolation()
    trial, measures = Trial(system, int(round), size == "quick"), [MEASURES[n] for n in names]
    measures[0].cluster(trial)
    figures = {}
    for measure in measures:
        figures |= zip((row.title for row in measure.rows), measure.take(trial), strict=True)
    Path(FIGURES_FILE).write_text(json.dumps(figures))
    # The end of the namespaces stops the cluster, and sooner than Ray's own shutdown would.
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
