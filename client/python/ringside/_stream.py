"""A request's output, chunk by chunk or whole, for threads and for asyncio."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import TYPE_CHECKING

from ._errors import InvalidError
from ._request import Request
from ._results import Choice, Chunk, Finish, Result
from ._waiting import LoopWaiter, ThreadWaiter

if TYPE_CHECKING:
    from typing_extensions import Self


class _Collector:
    def __init__(self) -> None:
        self._choices: dict[int, Choice] = defaultdict(lambda: Choice("", [], "cancelled"))
        self._texts: dict[int, list[str]] = defaultdict(list)

    def add(self, chunk: Chunk) -> None:
        choice = self._choices[chunk.choice]
        self._texts[chunk.choice].append(chunk.text)
        choice.tokens += chunk.tokens
        choice.logprobs += chunk.logprobs
        choice.top_logprobs += chunk.top_logprobs
        if chunk.finish:
            choice.text = "".join(self._texts[chunk.choice])
            choice.finish, choice.cum_logprob, choice.score = chunk.finish, chunk.cum_logprob, chunk.score

    def result(self, request: Request) -> Result:
        return Result(
            choices=[self._choices[index] for index in sorted(self._choices)],
            prompt_tokens=request.prompt_tokens,
            cached_tokens=request.cached_tokens,
            prompt_ids=request.prompt_ids,
            prompt_text="".join(request.prompt_texts),
            prompt_logprobs=request.prompt_logprobs,
        )


class _BaseStream:
    def __init__(self, request: Request, *, is_turn: bool) -> None:
        self._request = request
        self._is_turn = is_turn
        self._is_touched = self._is_closed = False

    @property
    def finish(self) -> Finish | None:
        """None until the stream has been read to its end."""
        return self._request.finish

    @property
    def prompt_tokens(self) -> int:
        """Known at the end, like `cached_tokens`. It counts a session's history too."""
        return self._request.prompt_tokens

    @property
    def cached_tokens(self) -> int:
        return self._request.cached_tokens

    def cancel(self) -> None:
        """Asks the worker to stop; read on for the rest. Safe in any thread and in a signal handler."""
        self._request.cancel()

    def close(self) -> None:
        """Cancels the request, if it still runs, and drops its output."""
        request = self._request
        if self._is_turn and request.id:  # its session reads on, to learn when the next turn may start
            self._is_closed = True
            request.serial += 1
            request.cancel()
        else:
            request.close()

    def __del__(self) -> None:
        self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _take(self) -> Chunk | None:
        request = self._request
        self._is_touched = True
        if self._is_closed:
            raise InvalidError("the stream was closed before its end")
        request.fail_if_closed()  # which may have happened since the wait ended
        if request.chunks:
            return request.chunks.popleft()
        if error := request.error:
            # A copy: the original's traceback would tie this stream, and its client, into a cycle.
            raise type(error)(*error.args)
        return None

    def _new_collector(self) -> _Collector:
        if self._is_touched:
            raise InvalidError("result() needs the whole stream, and some of it has been read")
        return _Collector()


class Stream(_BaseStream):
    """A running request. Leaving a `for` loop over it, or a `with` block, cancels what remains.

    It keeps nothing of what it has yielded, so it can run for ever.
    """

    def __init__(self, request: Request, waiter: ThreadWaiter, *, is_turn: bool = False) -> None:
        super().__init__(request, is_turn=is_turn)
        self._waiter = waiter

    def read(self, timeout: float | None = None) -> Chunk | None:
        """The next chunk, or None after the last. After TimedOutError the stream goes on."""
        self._waiter.wait(self._request.is_ready, timeout)
        return self._take()

    def __iter__(self) -> Iterator[Chunk]:
        try:
            while chunk := self.read():
                yield chunk
        finally:
            self.close()

    def result(self) -> Result:
        """Waits for the whole answer, in place of reading it."""
        collector = self._new_collector()
        with self:
            while chunk := self.read():
                collector.add(chunk)
        return collector.result(self._request)


class AsyncStream(_BaseStream):
    """A running request. Leaving an `async for` loop over it, or a `with` block, cancels what remains."""

    def __init__(
        self,
        request: Request,
        waiter: LoopWaiter,
        *,
        is_turn: bool = False,
        submit: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        super().__init__(request, is_turn=is_turn)
        self._waiter = waiter
        self._submit = submit  # for a request that must wait for something first

    async def read(self) -> Chunk | None:
        """The next chunk, or None after the last. If the wait is cancelled, the stream goes on."""
        if self._submit:
            await self._submit()
            self._submit = None
        await self._waiter.wait(self._request.is_ready)
        return self._take()

    def __aiter__(self) -> AsyncIterator[Chunk]:
        return _Loop(self)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()

    async def result(self) -> Result:
        """Waits for the whole answer, in place of reading it."""
        collector = self._new_collector()
        with self:
            while chunk := await self.read():
                collector.add(chunk)
        return collector.result(self._request)


class _Loop(AsyncIterator[Chunk]):
    """Closes the stream as its `async for` ends. An asynchronous generator would do so some time later."""

    def __init__(self, stream: AsyncStream) -> None:
        self._stream = stream

    async def __anext__(self) -> Chunk:
        try:
            chunk = await self._stream.read()
        except BaseException:
            self._stream.close()
            raise
        if chunk is None:
            raise StopAsyncIteration
        return chunk

    def __del__(self) -> None:
        self._stream.close()
