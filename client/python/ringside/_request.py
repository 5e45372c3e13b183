"""One request's life in its slot, without any waiting. Streams and sessions are built on this."""

import ctypes
import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast, overload

from . import _abi
from ._connection import Connection, Handle
from ._errors import Error, ExpiredError, InvalidError
from ._options import encode
from ._results import Chunk, Finish, SessionInfo


class TokenView(Sequence[int]):
    """Token ids where the worker wrote them. `tolist()`, `list()` and slices make copies that last.

    Once its stream is read again or closed, reading an id raises ExpiredError. This is not a memoryview,
    since a slice of one, or an array made over it, cannot be revoked.
    """

    __slots__ = ("_ids", "_length", "_request", "_serial")

    def __init__(self, request: "Request", ids: Any, length: int) -> None:
        self._request, self._serial, self._ids, self._length = request, request.serial, ids, length

    def tolist(self) -> list[int]:
        request = self._request
        if (handle := request.connection.handle) is not None and not request.connection.is_inherited():
            ids: list[int] = self._ids[: self._length]
            del handle  # which kept the memory mapped
            if request.serial == self._serial:  # asked afterwards, as another thread may be reading on
                return ids
        raise ExpiredError(
            "these ids expired when their stream was read again or closed; copy them with list()"
        )

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[int]:
        return iter(self.tolist())

    @overload
    def __getitem__(self, index: int) -> int: ...
    @overload
    def __getitem__(self, index: slice) -> list[int]: ...
    def __getitem__(self, index: int | slice) -> int | list[int]:
        return self.tolist()[index]

    def __eq__(self, other: object) -> bool:
        return self.tolist() == list(other) if isinstance(other, Sequence) else NotImplemented

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self.tolist(),)

    def __repr__(self) -> str:
        try:
            return f"TokenView({self.tolist()})"
        except ExpiredError:
            return "TokenView(expired)"


def _finish(event: _abi.Event) -> Finish:
    return cast(Finish, _abi.finish_name(event.finish).decode())


class Request:
    """`chunks` holds what has been read and not yet taken; the ring is read only while it is empty."""

    id = 0  # the library's handle, while we hold a slot

    def __init__(self, connection: Connection, options: Mapping[str, Any], operation: int = _abi.GENERATE):
        self.connection = connection
        self._settings, self._operation = encode(options), operation
        self._wants_logprobs = options.get("logprobs") is not None
        self._n_choices: int = options.get("n") or 1
        self._sums: dict[int, float] = {}
        self._ended_choices: set[int] = set()
        self._event = ctypes.POINTER(_abi.Event)()
        self.serial = 0  # rises whenever views expire

        self.chunks: deque[Chunk] = deque()
        self.is_cancelled = False
        self.finish: Finish | None = None
        self.error: Error | None = None
        self.prompt_tokens = self.cached_tokens = 0
        self.prompt_ids: list[int] = []
        self.prompt_texts: list[str] = []
        self.prompt_logprobs: list[float] = []
        self.sessions: list[SessionInfo] = []

    def __del__(self) -> None:
        if self.id:
            self.release()

    def submit(self, **more: Any) -> "Request":
        settings = self._settings + encode(more)
        with self.connection.entered() as handle:
            try:
                self._begin(handle)
                for key, (setter, *arguments) in settings:
                    handle.check(setter(handle, self.id, key, *arguments))
                handle.check(_abi.submit_as(handle, self.id, self._operation))
            except BaseException:
                self.release()
                raise
            if self.is_cancelled:
                _abi.cancel(handle, self.id)
        self._settings = []
        return self

    def _begin(self, handle: Handle) -> None:
        request, code = ctypes.c_uint64(), _abi.INTERRUPTED
        try:
            while code == _abi.INTERRUPTED:
                code = _abi.begin(handle, None, request)
        finally:
            self.id = request.value
            self.connection.kick()  # waiting for a slot may have swallowed a doorbell
        handle.check(code)
        self._read_arguments = (request, 0, ctypes.byref(self._event))

    def cancel(self) -> None:
        """Takes no lock, like ringside_cancel()."""
        self.is_cancelled = True
        _abi.cancel(self.connection.handle, self.id)

    def release(self) -> None:
        self.serial += 1
        if self.connection.is_inherited():
            return
        with self.connection.lock:
            request, self.id = self.id, 0
            if request:
                _abi.release(self.connection.handle, request)

    def close(self) -> None:
        """Drops whatever has not been taken, and fails those who wait for it."""
        if self.connection.is_inherited():
            return
        with self.connection.lock:
            if self.chunks or not self.finish:
                self.chunks.clear()
                self.error = self.error or InvalidError("the stream was closed before its end")
                self.connection.kick()
            self.release()

    def fail_if_closed(self) -> None:
        """The ids of chunks that were not yet taken go with the connection."""
        if self.connection.handle is None and not (self.finish or self.error):
            self.chunks.clear()
            self.error = InvalidError("the client is closed")

    def is_ready(self) -> bool:
        """Under the lock: reads until there is a chunk or an end, or nothing more has come."""
        try:
            while not (self.chunks or self.finish or self.error):
                if (handle := self.connection.handle) is None:
                    self.fail_if_closed()
                    break
                self.serial += 1
                code = _abi.read(handle, *self._read_arguments)
                if code == _abi.TIMEOUT:
                    return False
                if code:
                    self.error = handle.error(code)
                    self.release()
                else:
                    self._note(self._event[0])
        except BaseException:  # such as KeyboardInterrupt: an event may be lost, so none may follow it
            self.close()
            raise
        return True

    def has_ended(self) -> bool:
        """Under the lock: like is_ready(), and drops the chunks."""
        while self.is_ready():
            if self.finish or self.error:
                return True
            self.chunks.clear()
        return False

    def _note(self, event: _abi.Event) -> None:
        kind, text = event.kind, event.text[: event.text_bytes].decode()
        if kind == _abi.EVENT_TOKENS:
            chunk = Chunk(event.choice, text, TokenView(self, event.tokens, event.n_tokens))
            if self._wants_logprobs:
                self._add_logprobs(chunk, event)
            self.chunks.append(chunk)
        elif kind == _abi.EVENT_PROMPT:
            self.prompt_ids += event.tokens[: event.n_tokens]
            self.prompt_texts.append(text)
        elif kind == _abi.EVENT_PROMPT_LOGPROBS:
            self.prompt_logprobs += event.logprobs[: event.n_tokens]
        elif kind == _abi.EVENT_CHOICE_END:
            score = None if math.isnan(event.score) else event.score
            self._end_choice(event.choice, _finish(event), event.cum_logprob, score)
        elif kind == _abi.EVENT_SESSION:
            sizes = (event.session_tokens, event.session_window, event.session_sinks)
            self.sessions.append(SessionInfo(text, *sizes, running=bool(event.session_running)))
        elif kind == _abi.EVENT_DONE:
            self._end(event)

    def _add_logprobs(self, chunk: Chunk, event: _abi.Event) -> None:
        n_tokens, width = event.n_tokens, event.n_alternatives
        chunk.logprobs = event.logprobs[:n_tokens]
        self._sums[chunk.choice] = self._sums.get(chunk.choice, 0.0) + sum(chunk.logprobs)
        if width:
            pairs = [(pair.token, pair.logprob) for pair in event.alternatives[: n_tokens * width]]
            chunk.top_logprobs = [pairs[start : start + width] for start in range(0, len(pairs), width)]

    def _end_choice(self, choice: int, finish: Finish, cum_logprob: float, score: float | None) -> None:
        self._ended_choices.add(choice)
        total = cum_logprob if self._wants_logprobs else None
        self.chunks.append(Chunk(choice, "", (), finish=finish, cum_logprob=total, score=score))

    def _end(self, event: _abi.Event) -> None:
        """A search that ran to its end may have found fewer beams than were asked for."""
        finish = _finish(event)
        if finish == "cancelled" or not self._ended_choices:
            for choice in sorted(set(range(self._n_choices)) - self._ended_choices):
                self._end_choice(choice, finish, self._sums.get(choice, 0.0), None)
        self.prompt_tokens, self.cached_tokens, self.finish = event.prompt_tokens, event.cached_tokens, finish
        self.release()
