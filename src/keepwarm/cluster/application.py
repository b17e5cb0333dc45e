"""A cluster's deployments: its replicas, and for a config file the ingress too."""

import asyncio
import logging
from collections.abc import Sequence
from typing import Any

from ray import serve
from starlette.types import ASGIApp

from keepwarm.cluster.deployments import UNLIMITED, FixedLink, on_engine, replica_deployment
from keepwarm.cluster.fleet import Fleet
from keepwarm.cluster.ingress import PromptReader, create_ingress
from keepwarm.cluster.local_ray import confine_replica
from keepwarm.cluster.pool import ServePool, pool_deployment
from keepwarm.cluster.spec import ClusterSpec
from keepwarm.runtime.startup import tune_interpreter


def replica_deployments(spec: ClusterSpec) -> list[Any]:
    if spec.scaling:
        return [pool_deployment(spec)]
    return [replica_deployment(spec, index) for index in range(spec.replicas)]


def fleet_of(spec: ClusterSpec, handles: Sequence[Any]) -> Fleet:
    """`handles` are those of `replica_deployments`."""
    if spec.scaling:
        return Fleet([], ServePool(handles[0]), spec.scaling.fewest)
    return Fleet([FixedLink(handle) for handle in handles])


class ServeIngress:
    """The ingress behind Serve's own proxy, for a config file. `keepwarm cluster` runs its own."""

    async def __init__(self, spec: ClusterSpec, *handles: Any) -> None:  # type: ignore[misc]
        confine_replica()
        tune_interpreter()
        logging.getLogger("keepwarm").setLevel(spec.log_level)
        fleet = fleet_of(spec, handles)
        self._app = create_ingress(await asyncio.to_thread(lambda: PromptReader(spec.here())), fleet)
        fleet.start()

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._app


def application(spec: ClusterSpec) -> Any:
    replicas = replica_deployments(spec)
    return serve.deployment(
        serve.ingress()(ServeIngress),
        name="ingress",
        ray_actor_options={"num_cpus": 0, **on_engine(spec)},
        max_ongoing_requests=UNLIMITED,
        logging_config={"enable_access_log": False},
    ).bind(spec.portable(), *replicas)
