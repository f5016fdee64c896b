"""Load balancing across the replicas of one Triton model."""

import asyncio
import random
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from markprobe_api.errors import RejectedError, TargetError
from markprobe_api.rpc.server import log
from markprobe_api.settings import TargetSettings
from markprobe_probe.targets.base import TransientError
from markprobe_probe.targets.triton.replica import Replica, Signature, Tensors

DEFAULT_URL = "127.0.0.1:8001"
POLL_INTERVAL_SECONDS = 1


class ReplicaPool:
    """Sends each request to the least loaded replica. A failed replica is excluded until it responds again."""

    signature: Signature

    def __init__(self, model: str, settings: TargetSettings) -> None:
        urls = [url.strip() for url in (settings.base_url or DEFAULT_URL).strip(", ").split(",")]
        self.model = model
        self.replicas = [Replica(url, model, settings) for url in dict.fromkeys(urls)]
        self._in_flight_counts: Counter[Replica] = Counter()
        self._excluded_replicas: dict[Replica, asyncio.Task[None]] = {}

    async def load_signature(self) -> None:
        """Fetch the model's signature, which must be equal on all reachable replicas."""
        results = await asyncio.gather(
            *(replica.fetch_signature() for replica in self.replicas), return_exceptions=True
        )
        failures = [result for result in results if isinstance(result, BaseException)]
        for failure in failures:
            if not isinstance(failure, TransientError) or len(failures) == len(results):
                raise failure
        self.signature = next(result for result in results if isinstance(result, Signature))
        for replica, result in zip(self.replicas, results, strict=True):
            if isinstance(result, BaseException):
                self._exclude_replica(replica, result)
            else:
                self._check_signature(replica, result)

    @property
    def available_replica_count(self) -> int:
        """The number of replicas that are not excluded, and at least 1."""
        return max(1, len(self.replicas) - len(self._excluded_replicas))

    async def run_inference(self, values: Mapping[str, Any]) -> list[Tensors]:
        """Attempt inference once. After a failure, the retry is routed to another replica if one exists."""
        inputs = [self.signature.inputs[name].serialize_value(value) for name, value in values.items()]
        # Ties are broken at random, so that sample order does not correlate with the replica.
        replica = min(
            self.replicas,
            key=lambda replica: (replica in self._excluded_replicas, self._in_flight_counts[replica], random.random()),
        )
        self._in_flight_counts[replica] += 1
        try:
            if replica in self._excluded_replicas:
                self._check_signature(replica, await replica.fetch_signature())
            return await replica.run_inference(self.signature, inputs)
        except TransientError as error:
            self._exclude_replica(replica, error)
            raise
        finally:
            self._in_flight_counts[replica] -= 1

    def require_inputs(self, names: Iterable[str]) -> None:
        """Raise `RejectedError` if any of `names` is not an input of the model."""
        for name in names:
            if name not in self.signature.inputs:
                input_names = ", ".join(self.signature.inputs)
                raise RejectedError(
                    f"Triton's model {self.model!r} has no input {name!r}; its inputs are {input_names}."
                )

    async def aclose(self) -> None:
        for task in self._excluded_replicas.values():
            task.cancel()
        await asyncio.gather(*(replica.aclose() for replica in self.replicas))

    def _check_signature(self, replica: Replica, signature: Signature) -> None:
        if signature != self.signature:
            raise TargetError(f"Triton at {replica.address} serves a different model from the other replicas.")

    def _exclude_replica(self, replica: Replica, error: BaseException) -> None:
        if replica not in self._excluded_replicas:
            if len(self.replicas) > 1:
                log.warning("replica excluded", reason=str(error))
            self._excluded_replicas[replica] = asyncio.create_task(self._poll_until_recovered(replica))

    async def _poll_until_recovered(self, replica: Replica) -> None:
        while replica in self._excluded_replicas:
            await asyncio.sleep(POLL_INTERVAL_SECONDS)
            with suppress(TargetError):
                self._check_signature(replica, await replica.fetch_signature())
                del self._excluded_replicas[replica]
