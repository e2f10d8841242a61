"""Checks the dashboard and the alert rules against a real scrape.

Usage: check_queries.py SCRAPE FOLDER, where FOLDER has dashboard.json and alerts.yml.
Each sample becomes a series, counters grow, and promtool evaluates every query on them.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path


def series(scrape: str) -> list[dict[str, str]]:
    samples = re.findall(r"^(\w+)(?:\{(.*)\})? (\S+)$", scrape, re.MULTILINE)
    result = []
    for name, labels, value in samples:
        labels = ",".join(filter(None, [labels, 'job="any"', 'instance="node"']))
        step = value if name.endswith(("_total", "_bucket", "_sum", "_count")) else "0"
        result.append({"series": f"{name}{{{labels}}}", "values": f"{value}+{step}x10"})
    return result


def dashboard_queries(dashboard: str) -> list[str]:
    parsed = json.loads(dashboard)
    queries = [
        target["expr"] for panel in parsed["panels"] for target in panel["targets"]
    ]
    for variable in parsed["templating"]["list"]:
        if variable["type"] == "query":
            match = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"])
            assert match, variable["query"]
            queries.append(f'{match[1]}{{{match[2]}!=""}}')
    return [
        q.replace("$instance", ".*").replace("$__rate_interval", "5m") for q in queries
    ]


def alert_selectors(rules: str) -> list[str]:
    """A healthy daemon raises no alert, so only what the rules look at can be checked."""
    found = re.findall(r"\b(?:ipoibd|process)_\w+(?:\{[^}]*\})?", rules)
    # The daemon in the test has its adapter.
    return sorted({selector.replace('device=""', 'device!=""') for selector in found})


def main() -> int:
    scrape, folder = Path(sys.argv[1]).read_text(), Path(sys.argv[2])
    queries = dashboard_queries((folder / "dashboard.json").read_text())
    queries += alert_selectors((folder / "alerts.yml").read_text())
    # Comparing a value with itself leaves out NaN, which a panel shows as no data.
    checks = [
        {
            "expr": f"count(({query}) == ({query})) > bool 0",
            "eval_time": "10m",
            "exp_samples": [{"labels": "{}", "value": 1}],
        }
        for query in queries
    ]
    test = {
        "interval": "1m",
        "input_series": series(scrape),
        "promql_expr_test": checks,
    }
    with tempfile.NamedTemporaryFile("w", suffix=".yml") as file:
        json.dump({"tests": [test]}, file)
        file.flush()
        print(f"checking {len(queries)} queries", flush=True)
        return subprocess.run(
            ["promtool", "test", "rules", file.name], check=False
        ).returncode


if __name__ == "__main__":
    sys.exit(main())
