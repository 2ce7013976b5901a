"""A lock that Ctrl-C cannot leave held."""

from __future__ import annotations

import _thread


class Lock(_thread.RLock):  # type: ignore[misc]
    """Re-entrant, and meant for `with`.

    Python 3.14 handles signals after a built-in `__enter__` returns and before the block is protected. It does not do
    so after one written in Python. `__exit__` must stay built in, since signals are handled as any function starts.
    """

    def __enter__(self) -> bool:  # type: ignore[override]
        try:
            return self.acquire()
        except BaseException:
            try:  # noqa: SIM105  # `suppress` would run Python first.
                self.release()
            except RuntimeError:  # It was still waiting.
                pass
            raise
