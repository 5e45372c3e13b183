"""Prints the speed table for the card at hand, each figure beside its yardstick from the same run.

    python3 tests/bench/speed.py [PART...]

Everything is timed at a client, through the ring. docs/performance.md explains the rows.
"""

import contextlib
import itertools
import json
import sys
import tempfile
import time
import traceback
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import harness
import shapes

ONCE = ("--repeats", 1, "--warmups", 0)
SAMPLING = (
    "--temperature",
    0.8,
    "--top-k",
    50,
    "--top-p",
    0.9,
    "--repetition-penalty",
    1.1,
    "--presence-penalty",
    0.3,
)


def output_of(done):
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def report(work, figure, yardstick="", result="", targets=""):
    print(f"| {work} | {figure} | {yardstick} | {result} | {targets} |", flush=True)


def report_ratio(work, ms, other, other_ms, targets):
    report(work, f"{ms:.3f} ms", f"{other} {other_ms:.3f} ms", f"{ms / other_ms:.3f}", targets)


class Bench:
    """A worker on one shape, and that shape's yardsticks."""

    def __init__(self, worker, name, yardstick):
        self.worker, self.name, self.yardstick = worker, name, yardstick

    def run(self, *flags):
        return output_of(self.worker.cli("bench", "--json", *flags))

    def step_ms(self, *flags):
        return self.run(*ONCE, *flags)["step_ms"]["median"]

    def first_token_ms(self, n_tokens, *flags):
        return self.run("--prompt-tokens", n_tokens, "--new-tokens", 1, "--repeats", 20, *flags)[
            "first_token_ms"
        ]["median"]

    def decode(self, targets, *flags, work=""):
        figures = self.run(*ONCE, *flags)
        ms, n_tokens = figures["step_ms"]["median"], figures["sequences"] * figures["step_context"]
        n_bytes = self.yardstick["step_bytes"] + n_tokens * self.yardstick["token_bytes"]
        ceiling_ms = 1e3 * n_bytes / self.yardstick["bytes_per_s"]
        report(
            f"Decode {self.name}{work}",
            f"{ms:.3f} ms",
            f"ceiling {ceiling_ms:.3f} ms",
            f"{ceiling_ms / ms:.1%}",
            targets,
        )
        return ms

    def prefill(self, n_tokens, targets):
        ms, alone_ms = self.first_token_ms(n_tokens), self.yardstick["products_ms"][str(n_tokens)]
        report_ratio(
            f"First token, {self.name}, {n_tokens:,}-token prompt", ms, "products alone", alone_ms, targets
        )
        return ms


@contextlib.contextmanager
def bench_on(name, *flags, quantize=(), measured=True):
    with tempfile.TemporaryDirectory() as scratch:
        model = shapes.write_config(Path(scratch) / name, name)
        yardstick = output_of(harness.run("tests/yardstick", model, *quantize)) if measured else None
        print(f"{name}: {json.dumps(yardstick)}", file=sys.stderr)
        flags += ("--quantize", *quantize) if quantize else ()
        worker = harness.Worker(
            Path(scratch), "--model", model, "--random-weights", "--device", "cuda", *flags
        )
        try:
            yield Bench(worker, " ".join([name, *quantize]), yardstick)
        finally:
            worker.kill()


CROWD = ("--sequences", 64, "--prompt-tokens", 960)


def small():
    with bench_on("1B") as bench:
        greedy_ms = bench.decode("82% / 92%")
        added_us = 1e3 * (bench.step_ms(*SAMPLING) - greedy_ms)
        report(
            "Top-k, top-p and penalties, added to a greedy 1B step",
            f"{added_us:.0f} µs",
            targets="60 µs / 20 µs",
        )
    for name, targets in [("Qwen3-0.6B", "55%"), ("Qwen2.5-7B", "88%")]:
        with bench_on(name) as bench:
            bench.decode(targets)


def large():
    with bench_on("8B") as bench:
        one_ms = bench.decode("91% / 97%")
        bench.decode("85% / 95%", "--prompt-tokens", 32768, "--new-tokens", 32, work=" at 32,768 tokens")
        report_ratio("Decode 8B, 8 sequences", bench.step_ms("--sequences", 8), "one", one_ms, "1.10 / 1.04")
        report_ratio("Decode 8B, four beams", bench.step_ms("--beams", 4), "one", one_ms, "1.20 / 1.05")
        bench.decode("78% / 90%", *CROWD, work=", 64 sequences at 1,024 tokens")
        prefill_ms = bench.prefill(2048, "1.20 / 1.08")
        bench.prefill(128, "8 ms / 6.5 ms")
        turn_ms = bench.first_token_ms(20, "--history", 8000)
        report("First token, 8B, 20-token turn on 8,000", f"{turn_ms:.3f} ms", targets="10 ms")
        attention = f"{bench.yardstick['attention_flops_per_s'] / 1e12:.0f} TFLOP/s"
        report("Prefill attention at 8,192 tokens", attention, targets="400 / 620")

    with bench_on("8B", quantize=["int4"]) as bench:
        one_ms = bench.decode("65% / 82%")
        report_ratio("Decode 8B int4, 8 sequences", bench.step_ms("--sequences", 8), "one", one_ms, "1.25")
        report_ratio("Decode 8B int4, 32 sequences", bench.step_ms("--sequences", 32), "one", one_ms, "")
        report_ratio(
            "First token, 8B int4, 2,048-token prompt", bench.first_token_ms(2048), "bf16", prefill_ms, "1.25"
        )
    with bench_on("8B", quantize=["fp8"]) as bench:
        bench.decode("83% / 92%")
        bench.prefill(2048, "1.45 / 1.15")


def modes():
    """Every choice of weights and KV, on the same three jobs."""
    crowd_ms = {}
    for quantize, kv in itertools.product([[], ["fp8"], ["int4"]], ["auto", "int8"]):
        with bench_on("8B", "--kv-dtype", kv, quantize=quantize, measured=False) as bench:
            times_ms = bench.step_ms(), bench.step_ms(*CROWD), bench.first_token_ms(2048)
        report(
            f"{bench.name}, {kv} KV: a step of one, a step of 64, a 2,048-token prompt",
            ", ".join(f"{ms:.2f} ms" for ms in times_ms),
        )
        crowd_ms[bench.name, kv] = times_ms[1]
    report_ratio(
        "Decode 8B, 64 sequences, int8 KV",
        crowd_ms["8B", "int8"],
        "16-bit KV",
        crowd_ms["8B", "auto"],
        "under 1",
    )


def memory():
    before_mib = harness.gpu_used_mib()
    with bench_on("8B", "--memory", "8G", "--context", 8192, quantize=["int4"], measured=False) as bench:
        bench.step_ms("--prompt-tokens", 8160, "--new-tokens", 32)
        used_mib = harness.gpu_used_mib() - before_mib
    report("Card memory, 8B int4 with 8,192 tokens, `--memory 8G`", f"{used_mib:,} MiB", targets="8,192 MiB")


def urgent():
    with bench_on("8B", measured=False) as bench:
        probe = ("--priority", "interactive", "--new-tokens", 1, "--repeats", 100, "--pause-ms", 30)
        figures = bench.run(*probe, "--load", 64, "--load-seconds", 4)
    report(
        "First token, 8B, `interactive`, p99 beside `background` work",
        f"{figures['first_token_ms']['p99']:.1f} ms",
        f"the load alone {figures['load']['tokens_per_second_alone']:,.0f} tokens/s",
        f"it keeps {figures['load']['kept']:.0%}",
        "35 ms / 20 ms, and 70%",
    )


def recurrent():
    with bench_on("Mamba") as bench:
        bench.decode("70% / 88%")
        bench.prefill(2048, "")
    with bench_on("Mamba-2") as bench:
        short_ms = bench.decode("70% / 88%")
        bench.prefill(2048, "2.0 / 1.4")
        long_ms = bench.step_ms("--prompt-tokens", 100000)
        report_ratio("Decode Mamba-2 at 100,000 tokens", long_ms, "at 128", short_ms, "1")


def saturation():
    """Each request is one of a single wave that fills the batch, so its prompts' time is included."""
    for label, flags, quantize in [("bf16", (), ()), ("FP8 with int8 KV", ("--kv-dtype", "int8"), ["fp8"])]:
        with bench_on(
            "8B", "--max-batch", 1024, "--step-tokens", 4096, *flags, quantize=quantize, measured=False
        ) as bench:
            for n_in, n_out, n_sequences, published in [
                (128, 128, 1024, 28312),
                (1000, 1000, 384 if quantize else 192, 15220),
                (2048, 128, 384 if quantize else 128, 3450),
            ]:
                lengths = ("--prompt-tokens", n_in, "--new-tokens", n_out, "--sequences", n_sequences)
                rate = bench.run(*ONCE, *lengths)["tokens_per_second"]
                peer = (
                    (f"TensorRT-LLM publishes {published:,}", f"{rate / published:.0%}", "85% / 100%")
                    if quantize
                    else ()
                )
                report(f"Output tokens a second, 8B {label}, {n_in}/{n_out}", f"{rate:,.0f}", *peer)


def start():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as scratch:
        model = shapes.write_checkpoint(Path(scratch) / "8B", "8B")
        began = time.monotonic()
        worker = harness.Worker(Path(scratch), "--model", model, "--device", "cuda")
        try:
            worker.generate(prompt="Hello", max_tokens=1)
            seconds = time.monotonic() - began
        finally:
            worker.stop()
    report("Start to first token, 8B, files in memory", f"{seconds:.2f} s", targets="3 s / 1.5 s")


PARTS = {part.__name__: part for part in (small, large, modes, memory, urgent, recurrent, start, saturation)}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(PARTS):
        sys.exit(f"there is no part {unknown.pop()}; the parts are {', '.join(PARTS)}")
    report("Work", "Measured", "Yardstick", "Ratio", "Must / aim")
    report(*["---"] * 5)
    failed = []
    for part_name in sys.argv[1:] or PARTS:
        try:
            PARTS[part_name]()
        except Exception:  # such as a card too small for one part; the others still count
            traceback.print_exc()
            failed.append(part_name)
    sys.exit(f"FAILED: {', '.join(failed)}" if failed else 0)
