"""Checks at first use that the hosts which share a batch agree, with no collective and no waiting.

Each host leaves a digest in the key-value store of `jax.distributed`, and reads those of its two neighbours. Of two
that differ, the later one raises. A host whose neighbours never make the loader finds nothing, and goes on.
"""

from typing import Any

import jax

from jax_loader._base.errors import StateMismatchError
from jax_loader._base.reporting import warn
from jax_loader._plan.batches import Batching
from jax_loader._plan.graph import walk
from jax_loader._plan.layout import Placement
from jax_loader._state.cursor import Outline, Place, digest


class Agreement:
    def __init__(self, placement: Placement, batching: Batching, outlines: tuple[Outline, ...]) -> None:
        hosts = sorted({device.process_index for own in placement.shardings for device in own.device_set})
        at = hosts.index(me) if (me := jax.process_index()) in hosts else 0
        self._neighbours = sorted({hosts[at - 1], hosts[(at + 1) % len(hosts)]} - {me})
        self._client: Any = _store() if self._neighbours else None
        steps = [step for node in batching.nodes.values() for step in walk(node)] if self._client else []
        self._topic = digest(batching.pace, *(step.kind for step in steps))
        self._stream = self._client and digest(repr(outlines), repr([step.tunables for step in steps]))
        self._seeds: set[int] = set()

    @property
    def spans_hosts(self) -> bool:
        return bool(self._neighbours)

    def check_seed(self, seed: int) -> None:
        if self._client is None or seed in self._seeds:
            return
        if (found := self._dissent(f"{self._topic}", f"{seed}-{self._stream}")) is not None:
            host, (theirs, _, stream) = found[0], found[1].partition("-")
            if stream == str(self._stream):
                cause = f"the seed {seed} here, and {theirs} in process {host}. Give every host the same seed"
            else:
                cause = f"other data or settings here than in process {host}. loader.check_hosts(state) says which"
            raise StateMismatchError(
                f"The hosts share each batch, and would lose and repeat records: this loader has {cause}. "
                "For a loader that only one host uses, pass a sharding of that host's own devices"
            )
        self._seeds.add(seed)

    def other_shapes(self, place: Place, shapes: str) -> int | None:
        """A neighbour whose rows of the batch that ends at `place` have other shapes, if it has made them yet."""
        found = self._client and self._dissent(f"{self._stream}-{digest(repr(place))}", f"{digest(shapes)}")
        return found[0] if found else None

    def _dissent(self, topic: str, value: str) -> tuple[int, str] | None:
        """A host may use more values than another, as when it alone looks at a batch, but not other ones."""

        def told(host: int) -> set[str]:
            entries = self._client.key_value_dir_get(f"jax_loader/{topic}/{host}/")
            return {key.rpartition("/")[2] for key, _ in entries}

        self._client.key_value_set(f"jax_loader/{topic}/{jax.process_index()}/{value}", "1", allow_overwrite=True)
        own = told(jax.process_index())
        for host in self._neighbours:
            if value not in (theirs := told(host)) and theirs - own:
                return host, min(theirs - own)
        return None


def _store() -> Any:
    from orbax.checkpoint import multihost

    client = multihost.get_jax_distributed_client() if jax.distributed.is_initialized() else None
    if hasattr(client, "key_value_set") and hasattr(client, "key_value_dir_get"):
        return client
    warn("This job has no key-value store, so hosts cannot compare their seeds. Call loader.check_hosts(state) once")
    return None
