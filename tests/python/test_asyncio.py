"""The asyncio client."""

import asyncio
import os
import signal
import threading

import pytest
from built import ringside


@pytest.fixture
def client(tiny_worker):
    client = ringside.AsyncClient(tiny_worker.socket, n_slots=4, stream_bytes=8192)
    yield client
    client.close()


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, 60))


def repeating(token, n_tokens):
    return {"tokens": [1], "max_tokens": n_tokens, "logit_bias": {token: 100}}


def test_many_more_requests_than_slots_run_without_threads(client):
    async def main():
        n_threads = threading.active_count()
        results = await asyncio.gather(*(client.generate(**repeating(i, 1 + i % 9)) for i in range(100)))
        assert [result.tokens for result in results] == [[i] * (1 + i % 9) for i in range(100)]
        assert threading.active_count() == n_threads

    run(main())


def test_a_neglected_stream_pauses_alone(client):
    async def main():
        before = client.status().generated_tokens
        neglected = client.stream(**repeating(5, 2000))
        assert [id async for chunk in client.stream(**repeating(6, 1000)) for id in chunk.tokens] == [
            6
        ] * 1000
        assert client.status().generated_tokens - before < 1900
        assert (await neglected.result()).tokens == [5] * 2000

    run(main())


@pytest.mark.parametrize("way", ["break", "cancel the task"])
def test_leaving_a_loop_cancels_at_once(client, way):
    async def consume(stream, started):
        async for _ in stream:
            started.set()
            if way == "break":
                break
            await asyncio.sleep(0)

    async def main():
        streams = []
        for _ in range(12):  # more than the slots, and all still referred to
            streams.append(client.stream(**repeating(5, 2000)))
            task = asyncio.create_task(consume(streams[-1], started := asyncio.Event()))
            await started.wait()
            task.cancel()
            await asyncio.wait([task])
            with pytest.raises(ringside.InvalidError, match="closed before its end"):
                await streams[-1].read()

    run(main())


def test_waits_that_time_out_or_are_closed(tiny_worker, client):
    async def main():
        tiny_worker.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, tiny_worker.process.pid, os.WSTOPPED)
        try:
            kept, dropped = client.stream(**repeating(5, 3)), client.stream(**repeating(5, 3))
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(kept.read(), 0.02)
            asyncio.get_running_loop().call_later(0.01, dropped.close)
            with pytest.raises(ringside.InvalidError, match="stream was closed"):
                await dropped.read()
        finally:
            tiny_worker.process.send_signal(signal.SIGCONT)
        assert (await kept.result()).tokens == [5] * 3
        asyncio.get_running_loop().call_soon(client.close)
        with pytest.raises(ringside.InvalidError, match="client is closed"):
            await client.generate(**repeating(5, 2000))

    run(main())


def test_a_token_that_was_not_yet_taken_is_dropped_by_closing(tiny_worker, client):
    """Both reads are woken at once, and the first to run closes the client."""

    async def read_and_close():
        chunk = await client.stream(**repeating(5, 1)).read()
        client.close()
        return chunk

    async def main():
        tiny_worker.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, tiny_worker.process.pid, os.WSTOPPED)
        try:
            reads = asyncio.gather(read_and_close(), read_and_close(), return_exceptions=True)
            await asyncio.sleep(0)
        finally:
            tiny_worker.process.send_signal(signal.SIGCONT)
        tiny_worker.generate(**repeating(5, 20))  # holds the loop up until both have their token
        first, second = await reads
        assert isinstance(first, ringside.Chunk)
        assert repr(second) == repr(ringside.InvalidError("the client is closed"))

    run(main())


def test_one_loop_after_another(tiny_worker, client):
    expected = ringside.Client(tiny_worker.socket).score([1, 2], [[3], [4, 5]] * 5)
    for _ in range(3):
        scores = run(client.score([1, 2], [[3], [4, 5]] * 5))
        assert [score.tokens for score in scores] == [[3], [4, 5]] * 5
        assert scores[1].logprobs == pytest.approx(expected[1].logprobs, abs=1e-4)


def test_a_dead_worker_ends_every_read(start_worker, tiny_model):
    worker = start_worker(tiny_model, "--random-weights", "--threads", 1)

    async def main():
        async with ringside.AsyncClient(worker.socket, stream_bytes=8192) as client:
            asyncio.get_running_loop().call_soon(worker.kill)
            reads = [client.stream(**repeating(5, 2000)).result() for _ in range(3)]
            errors = await asyncio.gather(*reads, return_exceptions=True)
            assert [type(error) for error in errors] == [ringside.WorkerLostError] * 3

    run(main())
