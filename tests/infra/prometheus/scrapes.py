"""Collects a cluster's scrapes over virtual time, and has promtool run the alert rules on them."""

import json
import subprocess
from collections import defaultdict

from tests.support.metrics import RULES, samples

SCRAPE_S = 15
PER_MINUTE = 60 // SCRAPE_S


def promtool(*arguments, given=""):
    subprocess.run(["promtool", *arguments], cwd=RULES, input=given.encode(), check=True)


class Scrapes:
    """The scrapes so far, one every SCRAPE_S from time 0, and the alerts expected of them."""

    def __init__(self, folder):
        self._file = folder / "test.yml"
        self._series, self._checks, self._count = defaultdict(dict), [], 0

    def add(self, text, names=None):
        """Add the next scrape: all of its series, or those with these names."""
        for each in samples(text):
            if names is None or each.name in names:
                labels = ",".join(f'{name}="{value}"' for name, value in each.labels.items())
                self._series[f"{each.name}{{{labels}}}"][self._count] = str(each.value)
        self._count += 1

    def expect(self, *alerts, throughout=0):
        """Expect just these alerts to fire, and to have fired for the last `throughout` minutes."""
        looks = throughout * PER_MINUTE + 1
        fired = f'count_over_time(ALERTS{{alertstate="firing"}}[{looks * SCRAPE_S - 1}s])'
        self._checks.append(
            {
                "expr": f"sum by (alertname) ({fired})",
                "eval_time": f"{(self._count - 1) * SCRAPE_S}s",
                "exp_samples": [{"labels": f'{{alertname="{a}"}}', "value": looks} for a in alerts],
            }
        )

    def check(self):
        step = f"{SCRAPE_S}s"
        series = [
            {"series": name, "values": " ".join(values.get(i, "stale") for i in range(self._count))}
            for name, values in self._series.items()
        ]
        test = {"interval": step, "input_series": series, "promql_expr_test": self._checks}
        rules = [str(RULES / "alerts.yml")]
        content = {"rule_files": rules, "evaluation_interval": step, "tests": [test]}
        self._file.write_text(json.dumps(content))
        promtool("test", "rules", self._file)
