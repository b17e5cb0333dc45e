"""Replicas as Ray Serve deployments.

Where their number is fixed, each is a deployment of its own. That gives it a handle that reaches it
alone, and a number that outlives its restarts.
"""

import asyncio
import logging
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from typing import Any

from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from keepwarm.builds.folders import ENGINE_VARIABLE
from keepwarm.cache.plan import Query
from keepwarm.cluster.link import LEAVING_SECONDS, Cursor, Departed, Update
from keepwarm.cluster.local_ray import confine_replica
from keepwarm.cluster.replica import Replica
from keepwarm.cluster.spec import ClusterSpec
from keepwarm.cluster.updates import PERIOD_SECONDS, LogLines
from keepwarm.gateway.calls import Call, ReplyPart
from keepwarm.gateway.upstreams import UpstreamLost
from keepwarm.runtime.service import Service
from keepwarm.runtime.startup import tune_interpreter
from keepwarm.sim.recorder import recorder_for

log = logging.getLogger(__name__)

QUIET = {"log_level": "WARNING", "enable_access_log": False}
UNLIMITED = 1_000_000  # a replica orders and bounds its own queue
_LINGER_SECONDS = 3 * PERIOD_SECONDS  # longer than an update takes


class ServeReplica(Replica):
    async def __init__(self, spec: ClusterSpec, index: int) -> None:  # type: ignore[misc]  # Serve awaits it
        confine_replica()
        tune_interpreter()
        logger = logging.getLogger("keepwarm")
        logger.handlers, logger.propagate = [lines := LogLines()], False
        logger.setLevel(spec.log_level)
        settings = await asyncio.to_thread(spec.here, index)
        super().__init__(await asyncio.to_thread(Service, settings, recorder_for(settings)), lines)
        await self.start()

    async def __del__(self) -> None:
        if hasattr(self, "_service"):
            await self.close()

    async def linger(self) -> None:
        await asyncio.sleep(_LINGER_SECONDS)


class ServeLink:
    """Implements `Link`."""

    def __init__(self, handle: Any) -> None:
        self._handle, self._streaming = handle, handle.options(method_name="answer", stream=True)

    async def answer(self, call: Call) -> AsyncGenerator[ReplyPart, None]:
        with _as_loss():
            response, done = self._send_request(call), False
            try:
                async for part in response:
                    done = part.last
                    yield part
            finally:
                if not done:
                    response.cancel()

    async def next_update(self, cursor: Cursor | None) -> Update:
        update: Update = await self._call("next_update", cursor)
        return update

    async def warm(self, heads: list[Query]) -> None:
        await self._call("warm", heads)

    async def drain(self, seconds: float) -> None:
        await self._call("drain", seconds)

    async def close(self) -> None:
        await self._call("close")

    def _send(self, method: str, *arguments: object) -> Any:
        return getattr(self._handle, method).remote(*arguments)

    def _send_request(self, call: Call) -> Any:
        return self._streaming.remote(call)

    async def _call(self, method: str, *arguments: object) -> Any:
        with _as_loss():
            response = self._send(method, *arguments)
            try:
                return await response
            except asyncio.CancelledError:
                response.cancel()
                raise


class FixedLink(ServeLink):
    """The link to a replica that is a deployment of its own.

    Serve fails the calls that are open when it dies, but holds later ones until it restarts. So that a death
    between two updates is seen too, each goes out with a call that stays open into the next.
    """

    _lingering: asyncio.Task[bool] | None = None

    async def next_update(self, cursor: Cursor | None) -> Update:
        update = asyncio.create_task(super().next_update(cursor))
        earlier, self._lingering = self._lingering, asyncio.create_task(self._dies_soon())
        try:
            if earlier:
                await asyncio.wait([update, earlier], return_when=asyncio.FIRST_COMPLETED)
                if not update.done() and earlier.result():
                    raise UpstreamLost
            return await update
        except BaseException:
            update.cancel()
            self._lingering.cancel()
            self._lingering = None
            raise

    async def _dies_soon(self) -> bool:
        try:
            await self._call("linger")
        except UpstreamLost:
            return True
        return False


@contextmanager
def _as_loss() -> Iterator[None]:
    try:
        yield
    except Departed:  # Ray has wrapped it in an error of its own
        raise Departed from None
    except (RayError, RayServeException) as error:
        log.debug("a call to a replica failed: %s", error)
        raise UpstreamLost from error


def on_engine(spec: ClusterSpec) -> dict[str, Any]:
    """A worker loads the engine as it imports this module, so the choice must reach it in its environment."""
    return {"runtime_env": {"env_vars": {ENGINE_VARIABLE: spec.engine}}} if spec.engine else {}


def deployment_options(spec: ClusterSpec) -> dict[str, Any]:
    return {
        "ray_actor_options": {"num_cpus": spec.cpus, "num_gpus": spec.gpus, **on_engine(spec)},
        "max_ongoing_requests": UNLIMITED,
        "max_constructor_retry_count": 1,  # a wrong flag or file is still wrong on a second try
        "health_check_period_s": 2,
        "health_check_timeout_s": 120,  # it waits for the batch under way
        "graceful_shutdown_wait_loop_s": 0.1,
        "graceful_shutdown_timeout_s": LEAVING_SECONDS,
        "logging_config": QUIET,
    }


def replica_deployment(spec: ClusterSpec, index: int) -> Any:
    deployment = serve.deployment(ServeReplica, name=f"replica-{index}", **deployment_options(spec))
    return deployment.bind(spec.portable(), index)
