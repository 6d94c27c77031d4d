"""Time a classifier's int8 ONNX export against a transformers pipeline, and load its server.

    python benchmarks/shipping.py RUN TEST_FILE [--rounds 3] [--requests 50000]

RUN is a finished run, and TEST_FILE a CSV of texts and labels. The sides take turns; run nothing else meanwhile.
"""

from __future__ import annotations

import argparse
import asyncio
import csv
import json
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import psutil

import finetune

CLIENTS = 32
FIRST_ANSWER = """
import sys, finetune
finetune.load(sys.argv[1]).predict(["Where is my card?"])
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")), flush=True)
"""


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def in_turns(name: str, rounds: int, theirs: Callable[[], float], ours: Callable[[], float]) -> float:
    times = [(theirs(), ours()) for _ in range(rounds)]
    ratios, (slow, fast) = sorted(a / b for a, b in times), map(statistics.median, zip(*times, strict=True))
    spread = f"{statistics.median(ratios):.1f}x ({ratios[0]:.1f} to {ratios[-1]:.1f})"
    print(f"{name}: {1000 * slow:.1f} ms against our {1000 * fast:.1f} ms, {spread}", flush=True)
    return fast


def first_answer(folder: Path, peaks: dict[Path, int]) -> float:
    began = time.perf_counter()
    with subprocess.Popen([sys.executable, "-c", FIRST_ANSWER, folder], stdout=subprocess.PIPE) as process:
        peaks[folder] = int(process.stdout.readline()) // 1024
        return time.perf_counter() - began


@contextmanager
def server(folder: Path) -> Iterator[tuple[int, psutil.Process]]:
    command = [sys.executable, "-m", "finetune", "serve", folder, "--port", "0", "--max-body", "20000"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield int(re.search(r":(\d+)$", process.stderr.readline())[1]), psutil.Process(process.pid)
        finally:
            process.terminate()


def request(body: bytes) -> bytes:
    return b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)


async def ask_all(port: int, requests: Sequence[tuple[bytes, bool]]) -> list[tuple[int, object, float]]:
    """Each one's status, answer and seconds. A marked one is cut off. A light client leaves the server its cores."""
    results, places = [(0, None, 0.0)] * len(requests), iter(range(len(requests)))

    async def client() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for place in places:
            (content, is_cut), began = requests[place], time.perf_counter()
            writer.write(content[:-5] if is_cut else content)
            if is_cut:
                writer.close()
                reader, writer = await asyncio.open_connection("127.0.0.1", port)
                continue
            head = await reader.readuntil(b"\r\n\r\n")
            body = await reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))
            results[place] = int(head.split()[1]), json.loads(body), time.perf_counter() - began
        writer.close()

    await asyncio.gather(*(client() for _ in range(CLIENTS)))
    return results


def load_test(port: int, process: psutil.Process, texts: list[str], wanted: list[dict], count: int) -> None:
    generator = random.Random(0)
    bad = {"malformed": (b'{"inputs": ["a', 422), "wrong type": (b'{"inputs": [3]}', 422)}
    bad |= {"oversized": (json.dumps({"inputs": ["a " * 15000]}).encode(), 413), "cut off": (b'{"inputs": ["a"]}', 0)}
    outcomes, memory, largest = Counter[str](), [], 0.0
    for _ in range(10):
        kinds = [
            generator.choice(list(bad)) if generator.random() < 0.1 else generator.randrange(len(texts))
            for _ in range(count // 10)
        ]
        bodies = (bad[each][0] if each in bad else json.dumps({"inputs": [texts[each]]}).encode() for each in kinds)
        sent = [(request(body), kind == "cut off") for body, kind in zip(bodies, kinds, strict=True)]
        for kind, (status, answer, _) in zip(kinds, asyncio.run(ask_all(port, sent)), strict=True):
            if kind in bad:
                outcomes[kind if status == bad[kind][1] else "WRONG refusal"] += 1
            elif status != 200:
                outcomes["WRONG status"] += 1
            else:
                outcomes["same label" if answer[0]["label"] == wanted[kind]["label"] else "OTHER label"] += 1
                largest = max(largest, abs(answer[0]["score"] - wanted[kind]["score"]))
        memory.append(process.memory_info().rss >> 20)
    print(f"{count} requests: {dict(outcomes)}; scores differ by {largest:.2g} at most; MB after each tenth: {memory}")


def main() -> None:
    from transformers import pipeline

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--requests", type=int, default=50_000)
    options = parser.parse_args()
    with options.test.open(newline="", encoding="utf-8") as file:
        texts = [row[0] for row in list(csv.reader(file))[1:]]
    with tempfile.TemporaryDirectory() as scratch:
        plain = finetune.export(options.run, Path(scratch, "plain"))
        small = finetune.export(options.run, Path(scratch, "small"), format="onnx", int8=True, data=options.test)
        print(f"model.onnx has {(small / 'model.onnx').stat().st_size / 1e6:.0f} MB", flush=True)
        theirs = pipeline(
            "text-classification", model=str(plain), trust_remote_code=True, truncation=True, device="cpu"
        )
        ours, rounds, some = finetune.load(small), options.rounds, texts[:: len(texts) // 200]
        by_length = sorted(texts, key=lambda text: len(theirs.tokenizer(text)["input_ids"]))

        def each_alone(predict: Callable[[list[str]], object]) -> float:
            return statistics.median(seconds(lambda text=text: predict([text])) for text in some)

        in_turns("One text", rounds, lambda: each_alone(theirs), lambda: each_alone(ours.predict))
        in_turns(
            "The test set",
            rounds,
            lambda: seconds(lambda: theirs(by_length, batch_size=32)),
            lambda: seconds(lambda: ours.predict(texts)),
        )
        peaks: dict[Path, int] = {}
        in_turns(
            "The first answer", rounds, lambda: first_answer(options.run, peaks), lambda: first_answer(small, peaks)
        )
        print(f"Peak memory: {peaks[options.run]} MB against our {peaks[small]} MB", flush=True)
        with server(small) as (port, process):
            shuffled = random.Random(0).sample(texts, len(texts))
            sent, waits = [(request(json.dumps({"inputs": [text]}).encode()), False) for text in shuffled], []

            def served() -> float:
                return seconds(lambda: waits.extend(wait for *_, wait in asyncio.run(ask_all(port, sent))))

            in_turns(
                f"{CLIENTS} clients, against offline", rounds, served, lambda: seconds(lambda: ours.predict(texts))
            )
            median, last = (1000 * statistics.quantiles(waits, n=100)[place] for place in (49, 98))
            print(f"Their wait: median {median:.0f} ms, 99th percentile {last:.0f} ms", flush=True)
            if options.requests:
                load_test(port, process, texts, ours.predict(texts), options.requests)


if __name__ == "__main__":
    main()
