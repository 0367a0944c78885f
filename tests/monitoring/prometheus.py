"""A real Prometheus, and the dashboard's queries as Grafana would send them."""

import contextlib
import json
import subprocess
import time
from collections import Counter
from urllib.parse import urlencode

from lease_reaper.demo.cluster import free_port
from tests.support.chart import CHART
from tests.support.product import get
from tests.support.tiers import program
from tests.support.waiting import until

DASHBOARD = json.loads((CHART / "files/dashboard.json").read_text())
PRICE = 2.5
BAR = 5


@contextlib.contextmanager
def prometheus(folder, **jobs):
    scrapes = [
        {"job_name": job, "honor_labels": True, "static_configs": [{"targets": targets}]}
        for job, targets in jobs.items()
    ]
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "scrape_configs": scrapes,
        "rule_files": [str(CHART / "files/alerts.yaml")],
    }
    (folder / "prometheus.json").write_text(json.dumps(config))
    address = f"127.0.0.1:{free_port()}"
    flags = ("--config.file=prometheus.json", "--storage.tsdb.path=tsdb", "--log.level=error")
    command = [program("Prometheus", "prometheus"), f"--web.listen-address={address}", *flags]
    with subprocess.Popen(command, cwd=folder) as process:
        try:
            until(lambda: get(f"http://{address}/-/ready")[0] == 200, "Prometheus")
            yield Prometheus(address)
        finally:
            process.kill()


class Prometheus:
    def __init__(self, address):
        self._url = f"http://{address}/api/v1"
        self._began = int(time.time())

    def catch_up(self, targets):
        """Wait until every target has been scraped after this call, and that many are up."""
        scraped = f"sum(up) and min(timestamp(up)) > {time.time()}"
        until(lambda: self.query(scraped) == {"": targets}, "a scrape of each target")

    def until_alert(self, name, state=None):
        """Wait for an alert of the chart, which by default may still be pending, and return it."""

        def found():
            alerts = json.loads(get(f"{self._url}/alerts")[1])["data"]["alerts"]
            named = (each for each in alerts if each["labels"]["alertname"] == name)
            return next((each for each in named if state in (None, each["state"])), None)

        return until(found, f"the alert {name}")

    def dashboard(self, cluster=".*", step=BAR):
        """Each panel's result by its title or, for a table of several queries, by its column."""
        shown = {each["name"]: each["expr"] for each in DASHBOARD["annotations"]["list"]}
        for panel in DASHBOARD["panels"]:
            for target in (targets := panel.get("targets", ())):
                title = panel["title"]
                if len(targets) > 1:
                    columns = panel["transformations"][-1]["options"]["renameByName"]
                    title += f": {columns['Value #' + target['refId']]}"
                shown[title] = target["expr"]
        variables = {"namespace": ".*", "cluster": cluster, "price": PRICE, "__range": "1h"}
        for name, value in variables.items():
            shown = {title: expr.replace(f"${name}", str(value)) for title, expr in shown.items()}
        return {title: self.query(expr, step) for title, expr in shown.items()}

    def query(self, expr, step=BAR):
        """Return values by their labels. A graph's bars are added up, and a line gives its peak."""
        if "$__interval" in expr:
            span = {"start": self._began - step, "step": step, "end": time.time() + step}
            route, query = "query_range", {"query": expr.replace("$__interval", f"{step}s"), **span}
        else:
            route, query = "query", {"query": expr}
        status, text = get(f"{self._url}/{route}?{urlencode(query)}")
        assert status == 200, text
        values = Counter()
        for series in json.loads(text)["data"]["result"]:
            labels = (
                value for key, value in sorted(series["metric"].items()) if key != "namespace"
            )
            points = series.get("values") or [series["value"]]
            join = sum if "offset" in expr else max
            values[" ".join(labels)] += join(float(value) for _, value in points)
        return dict(values)
