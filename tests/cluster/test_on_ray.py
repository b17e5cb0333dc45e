"""`keepwarm cluster` on a local Ray. It is slow to start, so the tests share one; the last one stops it."""

import ipaddress
import json
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from keepwarm.cluster.fleet import SILENCE_SECONDS
from keepwarm.cluster.updates import PERIOD_SECONDS
from tests.api.support import CHAT, GENERATING, asking, counts, events, send, words
from tests.support.server import serve, until

KEY, OTHER_KEY = "first-secret-key", "second-secret-key"
REPLICA = "x-keepwarm-replica"


@pytest.fixture(scope="module")
def server(tiny_model):
    flags = ("--replicas", 2, "-np", 2, "--api-key", f"{KEY},{OTHER_KEY}")
    with serve(tiny_model("hybrid"), *flags, command="cluster") as running:
        running.client.headers["x-api-key"] = KEY
        yield running


def descendants(server):
    return psutil.Process(server.process.pid).children(recursive=True)


def titled(server, title):
    for process in descendants(server):
        with suppress(psutil.Error):
            if title in " ".join(process.cmdline()):
                return process
    return None


def replicas(server):
    return server.client.get("/cache").json()["replicas"]


def test_every_protocol_comes_back_to_its_warm_replica(server):
    for route in GENERATING:
        body = asking(route, words(200))
        assert counts(route, send(server, route, body))[0] < 50
        assert send(server, route, body | {"stream": True})["timings"]["cache_n"] > 190
    assert server.client.post("/tokenize", json={"content": "Hi"}).json()["tokens"]


def test_keys_and_salts_keep_their_own_caches(server):
    body, other = asking(CHAT, words(200)), {"x-api-key": OTHER_KEY}
    send(server, CHAT, body)
    assert server.client.post(CHAT, json=body, headers={"x-api-key": "wrong"}).status_code == 401
    assert counts(CHAT, send(server, CHAT, body, headers=other))[0] == 0
    assert counts(CHAT, send(server, CHAT, body | {"cache_salt": "salt"}))[0] == 0
    assert server.client.get("/cache", headers=other).json()["totals"]["finished"] == 1


def test_a_hang_up_cancels(server):
    body = asking(CHAT, "Hi", stream=True, max_tokens=-1, ignore_eos=True)
    with server.client.stream("POST", CHAT, json=body) as response:
        next(response.iter_lines())
    until(lambda: server.client.get("/cache").json()["totals"]["cancelled"] == 1)


def test_metrics_and_cache_cover_every_replica(server):
    families = {one.name: one for one in text_string_to_metric_families(server.client.get("/metrics").text)}
    evaluated = {one.labels["replica"]: one.value for one in families["llamacpp:prompt_tokens"].samples}
    assert evaluated.keys() == {"0", "1"} and all(evaluated.values())
    state = server.client.get("/cache").json()
    assert {request["replica"] for request in state["requests"]} == {0, 1}
    assert state["totals"]["prompt"] == sum(one["totals"]["prompt"] for one in state["replicas"])
    assert len(server.client.get("/slots").json()) == 4
    assert "whereabouts" in server.client.get("/").text  # the script that names a row's replica


def test_ray_keeps_to_loopback_and_logs_no_key(server):
    for process in descendants(server):
        for link in process.net_connections("tcp"):
            for host, _ in filter(None, (link.laddr, link.raddr)):
                assert ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback, process.cmdline()
    assert not titled(server, "dashboard.py")  # it would ask for cloud metadata
    folder = Path(titled(server, "local_ray").cmdline()[-1])
    logs = [path.read_bytes() for path in folder.rglob("*") if path.is_file()]
    assert logs and not any(KEY.encode() in log for log in logs)


def test_killing_a_replica_under_load_loses_nothing_that_had_not_begun(server):
    head = words(600)

    def body(text, **fields):
        return asking("/completion", f"{head} {text}", return_tokens=True, **{"max_tokens": 8, **fields})

    def tokens(request):
        response = server.client.post("/completion", json=request).raise_for_status()
        parts = list(events(response.text.splitlines())) if request.get("stream") else [response.json()]
        assert "error" not in parts[-1]
        return [token for part in parts for token in part["tokens"]], response.headers[REPLICA]

    # Only the victim's disk will have this.
    keepsake = asking(CHAT, words(500))
    home = server.client.post(CHAT, json=keepsake).headers[REPLICA]
    while (first := tokens(body(""))[1]) != home:
        head = words(600)
    victim = titled(server, f":replica-{first}")
    time.sleep(3)  # an idle server writes to disk after two seconds

    # Two endless streams take the victim's slots, so what follows them there cannot begin.
    begun, endings = threading.Barrier(3), []

    def endless():
        request = body("", stream=True, max_tokens=-1, ignore_eos=True)
        with server.client.stream("POST", "/completion", json=request) as response:
            stream = events(response.iter_lines())
            assert response.headers[REPLICA] == home and next(stream)["tokens"]
            begun.wait(60)
            endings.append(list(stream)[-1])

    load = [body(text, stream=stream) for text in ("", "", words(20), words(9)) for stream in (True, False)]
    with ThreadPoolExecutor(10) as pool:
        streams = [pool.submit(endless) for _ in range(2)]
        begun.wait(60)
        answers = [pool.submit(tokens, request) for request in load]
        until(lambda: replicas(server)[int(home)]["waiting"] >= 2)
        until(lambda: sum(not answer.done() for answer in answers) == replicas(server)[int(home)]["waiting"])
        victim.kill()
        answers = [answer.result()[0] for answer in answers]
        for stream in streams:
            stream.result()

    assert [ending["error"]["code"] for ending in endings] == [503, 503], json.dumps(endings)
    assert replicas(server)[int(home)]["retried"] >= 2
    assert answers == [tokens(request | {"cache_prompt": False})[0] for request in load]

    until(lambda: all(replica["up"] for replica in replicas(server)))
    response = server.client.post(CHAT, json=keepsake)
    assert response.headers[REPLICA] == home
    assert response.json()["cache"]["sources"]["disk"] > 500


def test_a_death_between_two_updates_is_noticed(server):
    ingress, victim = psutil.Process(server.process.pid), titled(server, ":replica-0")
    deaths = server.log.count("replica 0 is down")
    ingress.suspend()  # so the replica answers the open call, and dies before the next
    try:
        time.sleep(1.3 * PERIOD_SECONDS)
        victim.kill()
    finally:
        ingress.resume()
    until(lambda: server.log.count("replica 0 is down") > deaths, SILENCE_SECONDS - 3 * PERIOD_SECONDS)
    until(lambda: all(replica["up"] for replica in replicas(server)))


def test_sighup_and_sigterm_leave_nothing_behind(server):
    processes, folder = descendants(server), Path(titled(server, "local_ray").cmdline()[-1])
    # A second start would be slow, so this one gets both. Either would kill it if it had no handler.
    server.process.send_signal(getattr(signal, "SIGHUP", signal.SIGTERM))
    server.stop()
    assert server.process.returncode == 0 and not folder.exists()
    assert [one for one in processes if one.is_running() and one.status() != psutil.STATUS_ZOMBIE] == []
    assert "Traceback" not in server.log
