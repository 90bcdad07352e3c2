"""`Placement` as a request router of Ray Serve."""

import weakref
from collections import Counter
from typing import Any

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from llamakv.ray.call import Forwarded
from llamakv.ray.placement import Placement


class PrefixRouter(RequestRouter):
    """A router that sends a prompt to the replica that holds its prefix.

    Runs in the gateway's process. Ray's proxy could not use it: that routes before the body.
    """

    # Ray passes over a replica that is slow to give its queue's length, and ours keep cores busy.
    queue_len_response_deadline_s = 2.0

    def initialize_state(self, **options: Any) -> None:
        self._placement = Placement(**options)
        # Ray's own counts expire during a long reply, and lag behind a burst.
        self._unfinished: dict[str, str] = {}

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        if pending_request is None:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True
        call: Forwarded = pending_request.args[0]
        request = pending_request.metadata.internal_request_id
        self._unfinished.pop(request, None)
        replicas = {replica.replica_id.unique_id: replica for replica in candidate_replicas}
        if call.replica in replicas:
            best = call.replica
            others = []
        else:
            # Unless it is given, an engine chooses it for its model.
            known = (replica.routing_stats.get("parallel") for replica in candidate_replicas)
            self._placement.parallel = next(filter(None, known), self._placement.parallel)
            counts = Counter(list(self._unfinished.values()))
            best = self._placement.choose(call.keys, {name: counts[name] for name in replicas})
            others = [replica for name, replica in replicas.items() if name != best]
        self._unfinished[request] = best
        # Ray reports no end for a request that is cancelled before it is sent.
        weakref.finalize(call, self._unfinished.pop, request, None)
        return [[replicas[best]], others]

    def on_request_routed(
        self, pending_request: PendingRequest, replica_id: ReplicaID, result: object
    ) -> None:
        self._placement.record(pending_request.args[0].keys, replica_id.unique_id)
        if (request := pending_request.metadata.internal_request_id) in self._unfinished:
            self._unfinished[request] = replica_id.unique_id

    def on_request_completed(self, replica_id: ReplicaID, internal_request_id: str) -> None:
        if self._unfinished.get(internal_request_id) == replica_id.unique_id:
            self._unfinished.pop(internal_request_id, None)
