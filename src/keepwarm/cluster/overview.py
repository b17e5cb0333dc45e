"""Each replica's /metrics and /cache, joined into one."""

from collections.abc import Iterable, Mapping
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from keepwarm.api.wire import Json
from keepwarm.cluster.fleet import Fleet
from keepwarm.insight.journal import RECENT_REQUESTS
from keepwarm.insight.tree_view import MAX_SPANS

_SUMMED = ("running", "waiting", "idle_prefill_tokens", "totals")
_PIN_STATES = ("warm", "rebuilding", "failed")


class _Families(Collector):
    def __init__(self, families: Iterable[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return self._families


def join_metrics(fleet: Fleet, pages: Mapping[int, bytes]) -> bytes:
    """Every sample gains a `replica` label."""
    up = GaugeMetricFamily("keepwarm_replica_up", "Whether the replica answers.", labels=["replica"])
    retried = CounterMetricFamily(
        "keepwarm_retried_requests", "Requests sent again because the replica died.", labels=["replica"]
    )
    for index, member in enumerate(fleet.members):
        up.add_metric([str(index)], index in pages)
        retried.add_metric([str(index)], member.retried)
    families: dict[str, Metric] = {}
    for index, page in pages.items():
        for family in text_string_to_metric_families(page.decode()):
            joined = families.setdefault(family.name, Metric(family.name, family.documentation, family.type))
            for sample in family.samples:
                joined.samples.append(sample._replace(labels={**sample.labels, "replica": str(index)}))
    return generate_latest(_Families([*families.values(), up, retried]))


def join_caches(fleet: Fleet, states: Mapping[int, Json]) -> Json:
    """One server's shape, plus `replicas`. At least one must have answered."""
    requests = [entry | {"replica": index} for index, state in states.items() for entry in state["requests"]]
    pins = sorted((pin for state in states.values() for pin in state["pins"]), key=_trouble)
    replicas = [
        {"replica": index, "machine": member.machine, "up": index in states, "retried": member.retried}
        | ({name: states[index][name] for name in (*_SUMMED, "tiers")} if index in states else {})
        for index, member in enumerate(fleet.members)
    ]
    return {
        **next(iter(states.values())),
        **{name: _sum([state[name] for state in states.values()]) for name in _SUMMED},
        "tiers": _join_tiers([replica for replica in replicas if replica["up"]]),
        "requests": sorted(requests, key=lambda entry: -entry["time"])[:RECENT_REQUESTS],
        "pins": list({pin["id"]: pin for pin in pins}.values()),
        "tree": _join_trees({index: state["tree"] for index, state in states.items()}),
        "replicas": replicas,
    }


def _trouble(pin: Json) -> int:
    return _PIN_STATES.index(pin["state"])


def _sum(values: list[Any]) -> Any:
    if isinstance(values[0], dict):
        keys = dict.fromkeys(key for value in values for key in value)
        return {key: _sum([value[key] for value in values if key in value]) for key in keys}
    return None if None in values else round(sum(values), 3)


def _join_tiers(replicas: list[Json]) -> Json:
    """The replicas of one machine share a folder, and its cap."""
    tiers: Json = _sum([replica["tiers"] for replica in replicas])
    cap = sum({replica["machine"]: replica["tiers"]["disk"]["budget"] for replica in replicas}.values())
    return tiers | {"disk": {"used": min(tiers["disk"]["used"], cap), "budget": cap}}


def _join_trees(trees: Mapping[int, Json]) -> Json:
    spans: list[Json] = []
    hidden, share = sum(tree["hidden"] for tree in trees.values()), max(MAX_SPANS // len(trees), 1)
    for index, tree in trees.items():
        base = len(spans)
        for span in tree["spans"]:
            parent = None if span["parent"] is None else base + span["parent"]
            if span["id"] < share:
                spans.append(span | {"id": base + span["id"], "parent": parent, "replica": index})
            elif parent is None:
                hidden += 1
            elif parent < len(spans):
                spans[parent]["hidden"] += 1
    return {"spans": spans, "hidden": hidden}
