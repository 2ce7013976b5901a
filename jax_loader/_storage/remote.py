"""Files behind fsspec."""

import asyncio
import os
import posixpath
import re
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from typing import Any

from jax_loader._base.errors import LoaderError
from jax_loader._base.retry import retrying
from jax_loader._base.threads import run_all
from jax_loader._storage.arrays import decode, encode
from jax_loader._storage.services import IN_FLIGHT, S3, Gcs, Hub, Service, ShortRead
from jax_loader._storage.store import ABSENT, FOLDER, File, changed, expand_braces, is_system_file

_SERVICES = {"s3": S3, "s3a": S3, "gs": Gcs, "gcs": Gcs, "hf": Hub}
_USER = re.compile(r"(?<=://)[^/\s]*@")
_QUERY = re.compile(r"(https?://[^\s?'\"]*)\?[^\s'\"]*")
_PASSWORD = re.compile(r"://[^/\s:]*:([^/\s]+)@")
_SECRET_OPTION = re.compile(r"key|secret|token|pass|credential|auth|signature|connection_string|cookie|header", re.I)


class RemoteStore:
    """One file system. It pickles with its options, and connects again in each process."""

    local = False

    def __init__(self, url: str, options: Mapping[str, Any] | None) -> None:
        self._url = url
        self._options = dict(options or {})
        self._service = _SERVICES.get(url.partition("://")[0], Service)()
        self._queries: dict[bytes, str] = {}  # A signed URL's query is no part of its name.
        self._connection: tuple[int, Any] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_connection": None}

    @property
    def fs(self) -> Any:
        if self._connection is None or self._connection[0] != os.getpid():
            self._connection = os.getpid(), self._connect()
        return self._connection[1]

    def path_of(self, url: str) -> bytes:
        if url.startswith(("http://", "https://")):
            url, mark, query = url.partition("?")
            if mark:
                self._queries.update(dict.fromkeys(map(encode, [url, *expand_braces(url)]), mark + query))
            return encode(url)
        return encode(self.fs._strip_protocol(url.split("::")[0]))

    def shown(self, path: bytes) -> str:
        text = decode(path)
        _, chain, outer = self._url.partition("::")
        return redact(text if "://" in text else f"{self._url.partition('://')[0]}://{text}{chain}{outer}")

    def look(self, paths: Sequence[bytes]) -> list[File]:
        found = self._ask([(self._service.look, path) for path in paths])
        return [File(path, *(answer or (ABSENT, 0))) for path, answer in zip(paths, found, strict=True)]

    def walk(self, folder: bytes, enter: Callable[[bytes], bool], keep: Callable[[bytes], bool]) -> Iterator[File]:
        top = folder.rstrip(b"/") + b"/" if folder else b""

        def listed(request: Any, folders: Sequence[bytes]) -> list[tuple[bytes, int | None, int]]:
            answers = self._ask([(request, path) for path in folders])
            found = [entry for answer in answers for entry in answer or ()]
            return [(encode(path).removeprefix(top), size, stamp) for path, size, stamp in found]

        # The top level alone comes first, so that a glob skips whole folders and the rest are listed side by side.
        entries = listed(self._service.ls, [folder])
        folders = {name.rstrip(b"/") for name, size, _ in entries if size == FOLDER and name != folder} - {b""}
        entered = [top + name for name in folders if not is_system_file(name) and enter(name)]
        entries += listed(self._service.find, entered)
        for name, size, stamp in entries:
            parts = name.split(b"/")
            if size != FOLDER and all(parts) and not any(map(is_system_file, parts)) and keep(name):
                yield File(name, size, stamp) if size is not None else self.look([top + name])[0]._replace(path=name)

    def read_spans(self, spans: Sequence[tuple[File, int, int]]) -> list[bytes]:
        wanted = [span for span in spans if span[1] < span[2]]
        answers = self._ask([(self._service.read, file.path, start, stop, file) for file, start, stop in wanted])
        # Where a reply does not say which version it came from, ask afterwards.
        replies = zip(wanted, answers, strict=True)
        doubtful = list(dict.fromkeys(span[0] for span, answer in replies if not (answer and answer[1])))
        for file, now in zip(doubtful, self.look([file.path for file in doubtful]), strict=True):
            if now != file:
                raise changed(self.shown(file.path), file, now.size)
        for (file, _, _), answer in zip(wanted, answers, strict=True):
            if answer is None:
                raise changed(self.shown(file.path), file, ABSENT)
        data = (answer[0] for answer in answers)
        return [next(data) if start < stop else b"" for _, start, stop in spans]

    def write(self, path: bytes, data: bytes) -> None:
        def attempt() -> None:
            if not self.fs.async_impl:  # Object stores have no folders, and would try to make the bucket.
                self.fs.makedirs(posixpath.dirname(decode(path)), exist_ok=True)
            self.fs.pipe_file(decode(path), data)

        try:
            return retrying(attempt, "Writing to remote storage")
        except Exception as error:
            problem = self._describe(error)
        raise LoaderError(f"Cannot write {self.shown(path)}: {problem}. Check that the credentials allow writing")

    def _connect(self) -> Any:
        try:
            return self._service.connect(self._url, self._options)
        except ImportError:
            raise
        except Exception as error:
            problem = self._describe(error)
        raise ValueError(f"Cannot open {redact(self._url)}: {problem}. Check the URL and storage_options")

    def _ask(self, calls: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Answers to `(request, path, *arguments)`, all at once. Only failures are repeated. `None`: not found."""
        answers: dict[int, Any] = {}

        def attempt() -> None:
            pending = [number for number in range(len(calls)) if number not in answers]
            failure: Exception | None = None
            for number, answer in zip(pending, self._gather([calls[number] for number in pending]), strict=True):
                if isinstance(answer, Exception) and self._service.is_missing(answer):
                    answers[number] = None
                elif not isinstance(answer, Exception):
                    answers[number] = answer
                else:
                    # A new error, since the library's own may hold credentials.
                    problem = f"{self.shown(calls[number][1])}: {self._describe(answer)}"
                    if self._service.is_permanent(answer):
                        raise LoaderError(f"Cannot read {problem}. Check the URL, the credentials and storage_options")
                    if self._service.retries_itself and not isinstance(answer, ShortRead):
                        raise LoaderError(
                            f"Cannot read {problem}. Check the connection; the same state can then be stepped again"
                        )
                    failure = failure or ConnectionError(problem)
            if failure:
                raise failure

        if calls:
            retrying(attempt, "Reading from remote storage")
        return [answers[number] for number in range(len(calls))]

    def _gather(self, calls: Sequence[tuple[Any, ...]]) -> list[Any]:
        fs = self.fs

        async def one(request: Any, path: bytes, *arguments: Any) -> Any:
            try:
                return await request(fs, decode(path) + self._queries.get(path, ""), *arguments)
            except Exception as error:
                return error

        if not fs.async_impl:
            return run_all(lambda call: _finish(one(*call)), calls)
        answers: list[Any] = [None] * len(calls)
        queue = enumerate(calls)

        async def drain() -> None:
            for number, call in queue:
                answers[number] = await one(*call)

        async def everything() -> None:
            await asyncio.gather(*(drain() for _ in range(min(len(calls), IN_FLIGHT))))

        future = asyncio.run_coroutine_threadsafe(everything(), fs.loop)
        try:
            future.result()
        finally:
            future.cancel()
        return answers

    def _describe(self, error: Exception) -> str:
        cause = error.__cause__ if isinstance(error, FileNotFoundError) and error.__cause__ else error
        return scrub(f"{type(cause).__name__}: {cause}", self._url, self._options)


def _finish(coroutine: Coroutine[Any, Any, Any]) -> Any:
    """Runs a request on a blocking file system, where it never has to wait for a loop."""
    try:
        coroutine.send(None)
    except StopIteration as done:
        return done.value
    raise AssertionError("A blocking file system awaited")


def redact(text: str) -> str:
    """Drops the user, password and query of each URL."""
    return _QUERY.sub(r"\1", _USER.sub("", text))


def scrub(text: str, url: str, options: Mapping[str, Any]) -> str:
    """Also hides the secrets of this connection, which servers and libraries may echo."""
    for secret in sorted([*_secrets(options, False), *_PASSWORD.findall(url)], key=len, reverse=True):
        text = re.sub(rf"\b{re.escape(secret)}\b" if len(secret) < 6 else re.escape(secret), "***", text)
    return redact(text)


def _secrets(value: Any, secret: bool) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _secrets(item, secret or _SECRET_OPTION.search(str(name)) is not None)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _secrets(item, secret)
    elif secret and isinstance(value, str) and value:
        yield value
