"""Runs real agent clients through a task, and checks that each call evaluates only what is new.

`make clients` installs them and runs this. The server, the proxy and the clients share a network
namespace that has only loopback, and each client has an empty environment and a scratch home.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.api.support import counts
from tests.clients import floor, task
from tests.clients.agents import CONTEXT, INSTALLED, agents
from tests.clients.proxy import proxying
from tests.support.models import BUILD, random_model
from tests.support.server import serve

PORT = 8080
TURN_SECONDS = 900
LLAMA_SOURCE = Path(os.environ.get("KEEPWARM_LLAMA_SOURCE", BUILD / "llama.cpp"))
TEMPLATE = LLAMA_SOURCE / "models/templates/Qwen3.5-4B.jinja"
LOGS = INSTALLED / "logs"


def isolate():
    """Start again in a fresh network namespace. A user namespace lets anyone make one."""
    unshare = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    run = [sys.executable, "-m", "tests.clients.run", "--isolated", *sys.argv[1:]]
    os.execvp("unshare", [*unshare, "sh", "-c", 'ip link set lo up && exec "$@"', "sh", *run])


def converse(agent, proxy, scratch, log):
    """Yields what went wrong."""
    home, project = scratch / "home", scratch / "project"
    for folder, files in ((home, agent.files), (project, task.FILES)):
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text, encoding="utf-8")
    variables = {"HOME": home, "PATH": f"{INSTALLED}/node/bin:/usr/bin:/bin", **agent.environment}
    bare = ["env", "-i", *(f"{name}={value}" for name, value in variables.items())]
    options = {"cwd": project, "stdin": subprocess.DEVNULL, "stderr": log, "encoding": "utf-8"}
    subprocess.run([*bare, "git", "init", "--quiet"], check=True, **options)
    for number, (message, steps) in enumerate(task.turns(agent, project).items()):
        proxy.steps.extend(steps)
        command = ["timeout", str(TURN_SECONDS), *bare, *(agent.resume if number else agent.start), message]
        done = subprocess.run(command, stdout=subprocess.PIPE, **options)
        log.write(done.stdout)
        if done.returncode or proxy.steps or steps[-1].text not in done.stdout:
            yield f"turn {number + 1} did not reach its answer (exit status {done.returncode})"
            return
    summary = project / "summary.md"
    if not summary.exists() or summary.read_text(encoding="utf-8") != task.SUMMARY:
        yield "summary.md is not what the model wrote"


def audit(server, exchanges):
    """Prints each call's counts, and yields what is wrong with them."""
    print("  call   prompt  evaluated    new  framing")
    calls = 0
    for exchange in filter(lambda exchange: exchange.body, exchanges):
        if exchange.status != 200 or not exchange.totals:
            yield f"{exchange.route} answered {exchange.status}, ending in {bytes(exchange.reply[-300:])}"
            continue
        cached, evaluated = counts(exchange.route, exchange.totals)
        if not exchange.step:
            print(f"  side {cached + evaluated:8} {evaluated:10}")
            if exchange.body.get("tools"):
                yield "the client made a call that the task does not have"
            continue
        calls += 1
        texts = floor.news(exchange.body)
        new, framing = floor.sizes(server, texts)
        print(f"  {calls:4} {cached + evaluated:8} {evaluated:10}", f"{new:6} {framing:8}" * (calls > 1))
        if absent := [part for part in exchange.step.news if not any(part in text for text in texts)]:
            yield f"call {calls} does not bring {absent}"
        if calls > 1 and evaluated > new + framing:
            yield f"call {calls} evaluated {evaluated - new - framing} tokens too many"


def run(agent, model, flags):
    print(f"{agent.name} {agent.version}, {agent.protocol}")
    logs = LOGS / agent.key
    logs.mkdir(parents=True, exist_ok=True)
    with (
        serve(model, "-c", CONTEXT, "--chat-template-file", TEMPLATE, *flags) as server,
        proxying(PORT, server) as proxy,
        tempfile.TemporaryDirectory(prefix="keepwarm-client-") as scratch,
        (logs / "client.log").open("w", buffering=1, encoding="utf-8") as log,
    ):
        faults = list(converse(agent, proxy, Path(scratch), log))
        sent = [{"route": each.route, "status": each.status, "body": each.body} for each in proxy.exchanges]
        (logs / "requests.json").write_text(json.dumps(sent, indent=1))
        (logs / "server.log").write_text(server.log, encoding="utf-8")
        faults += audit(server, proxy.exchanges)
    for fault in faults:
        print(f"  FAILED: {fault}; see {logs}")
    return not faults


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the server.")
    parser.add_argument("--only", default="", help="a client, a protocol, or both, as in pi-chat")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    options, flags = parser.parse_known_args()
    model = random_model("hybrid")  # its tokenizer may have to be downloaded
    if not options.isolated:
        isolate()
    if any(name != "lo" and _is_up(name) for _, name in socket.if_nameindex()):
        sys.exit("the clients run only where loopback is the whole network")
    known = {agent.key: agent for agent in agents(f"http://127.0.0.1:{PORT}")}
    chosen = [agent for name, agent in known.items() if options.only in name]
    if not chosen:
        parser.error(f"--only matches none of {', '.join(known)}")
    sys.stdout.reconfigure(line_buffering=True)
    passed = sum(run(agent, model, flags) for agent in chosen)
    print(f"{passed} of {len(chosen)} passed")
    sys.exit(passed != len(chosen))


def _is_up(interface):
    return bool(subprocess.check_output(["ip", "link", "show", "up", "dev", interface]))


if __name__ == "__main__":
    main()
