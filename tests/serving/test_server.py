"""Real servers on free ports of this machine."""

import http.client
import json
import os
import re
import shutil
import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import forked
import openai
import pytest
import tiny
from every_task import TASKS, sample
from fastapi.testclient import TestClient
from prometheus_client.parser import text_string_to_metric_families

import finetune
import heads
from finetune.cli import main
from finetune.serving.app import make_app
from finetune.settings.serving import ServingSettings

MARKUP = "<img src=x onerror=window.ran=1>"
LABELS = [f"{MARKUP}{n}" for n in range(3)]
SLOW = """
import pathlib, time, heads, finetune

@finetune.register
class Slow(heads.ClassificationHead):
    def forward(self, features):
        pathlib.Path("busy").touch()
        while pathlib.Path("hold").exists():
            time.sleep(0.01)
        if 9 in features["layout"].lengths:
            raise RuntimeError("a secret")
        return super().forward(features)

    accepts_packed = True
"""


class Server:
    def __init__(self, process, log):
        self.process, self.log, deadline = process, log, time.monotonic() + 120
        while not (found := re.search(r"http://127.0.0.1:(\d+)", log.read_text())):
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.02)
        self.url, self.port = found[0], int(found[1])

    def ask(self, path, body=None, key="k"):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        content = body if isinstance(body, bytes | type(None)) or hasattr(body, "__next__") else json.dumps(body)
        connection.request("GET" if body is None else "POST", path, content, {"Authorization": f"Bearer {key}"})
        response = connection.getresponse()
        text = response.read().decode()
        connection.close()
        return response.status, json.loads(text) if "json" in response.headers["Content-Type"] else text

    def metric(self, name):
        families = text_string_to_metric_families(self.ask("/metrics")[1])
        return sum(each.value for family in families for each in family.samples if each.name == f"finetune_{name}")


@contextmanager
def serving(model, folder, *options):
    with (log := folder / "server.log").open("w") as file:
        command = [sys.executable, "-m", "finetune", "serve", str(model), "--port", "0", *options]
        process = forked.Popen(
            command, stdout=file, stderr=file, cwd=folder, env=os.environ | {"FINETUNE_API_KEY": "k"}
        )
    try:
        yield Server(process, log)
    finally:
        process.kill()
        process.wait()


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    finetune.Model(
        finetune.Upstream(tiny.transformer(), tiny.tokenizer(), max_length=16),
        heads.ClassificationHead(tiny.HIDDEN, LABELS),
    ).save(folder / "saved")
    finetune.export(folder / "saved", folder / "onnx", format="onnx")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder / "onnx", folder, "--max-body", "2000", "--max-inputs", "5") as server:
        yield server


def test_good_and_bad_requests_at_once_each_get_their_own_answer_and_no_text_is_logged(server, folder):
    texts = [row["text"] for row in tiny.rows(40)]
    wanted = finetune.load(folder / "saved").predict(texts, top_k=2)
    bad = [
        (b'{"inputs": ["a secret', 422),
        (b"\xff\xfe", 422),
        ({"inputs": "a secret"}, 422),
        ({"inputs": [None]}, 422),
        ({"inputs": [{"input_ids": [10**9], "secret": 1}]}, 422),
        ({"inputs": ["a secret"] * 6}, 422),
        ({"inputs": ["a secret"], "topk": 2}, 422),
        ({"inputs": ["a secret"], "min_precision": 0.9}, 422),
        ({"inputs": ["a secret" * 300]}, 413),
        (iter([b" " * 3000]), 413),
    ]
    requests = [{"inputs": texts[n : n + 2], "top_k": 2} for n in range(0, 40, 2)]
    with socket.create_connection(("127.0.0.1", server.port)) as cut:
        cut.sendall(
            b'POST /predict HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer k\r\nContent-Length: 99\r\n\r\n{"a secret'
        )
    with ThreadPoolExecutor(30) as pool:
        answers = list(pool.map(lambda body: server.ask("/predict", body), [*requests, *(body for body, _ in bad)]))
    assert [status for status, _ in answers] == [200] * 20 + [status for _, status in bad]
    found = [record for _, records in answers[:20] for record in records]
    assert [each["top_k"][1]["label"] for each in found] == [each["top_k"][1]["label"] for each in wanted]
    assert [each["score"] for each in found] == pytest.approx([each["score"] for each in wanted], abs=1e-5)
    assert all(content["error"]["message"] for _, content in answers[20:])
    assert server.log.read_text().count("\n") == 1


def test_it_describes_itself_and_asks_for_its_key(server):
    assert [server.ask(path, key="wrong")[0] for path in ("/info", "/metrics", "/health", "/")] == [401, 401, 200, 200]
    assert server.ask("/predict", {"inputs": []}, key="é")[0] == 401
    assert server.ask("/predict", {"inputs": []}) == (200, [])
    info = server.ask("/info")[1]
    assert (info["task"], info["labels"], info["limits"]["max_inputs"]) == ("classification", LABELS, 5)
    body = server.ask("/openapi.json")[1]["paths"]["/predict"]["post"]["requestBody"]
    assert body["content"]["application/json"]["schema"]["required"] == ["inputs"]
    assert server.metric("requests_total") >= 4


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("/predict", {"text": "a"}, 422, 'looks like {"inputs": ["..."]}'),
        ("/predict", {"inputs": ["a", {"body": "a"}]}, 422, "Input 1 is not of this model's form"),
        ("/predict", None, 405, "a POST to /predict"),
        ("/v1/embeddings", {"input": "a"}, 404, "a POST to /predict"),
    ],
)
def test_a_refusal_says_what_to_send(path, body, status, message, server):
    found, content = server.ask(path, body)
    assert found == status and message in content["error"]["message"]


@pytest.mark.skipif(shutil.which("chromium") is None, reason="needs chromium on PATH")
def test_the_page_answers_in_a_browser_and_markup_stays_text(server, folder):
    from playwright.sync_api import expect, sync_playwright

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-quic"]).new_page()
        asked = []
        page.on("request", lambda request: asked.append(request.url))
        page.goto(server.url)
        page.get_by_label("key").fill("k")
        page.get_by_role("button").click()
        page.get_by_label("text").fill(text := f"{MARKUP} red fox " * 9)
        page.get_by_role("button").click()
        expect(page.locator("#answer")).to_contain_text(finetune.load(folder / "saved").predict([text])[0]["label"])
        expect(page.locator("#record")).to_contain_text("was cut")
        assert page.locator("img").count() == 0 and page.evaluate("() => window.ran") is None
        assert all(url.startswith(server.url) for url in asked)


def test_waiting_requests_share_a_batch_a_full_queue_refuses_and_sigterm_finishes_the_rest(tmp_path, monkeypatch):
    monkeypatch.setattr("finetune.model.folders._registered", {})
    (tmp_path / "slow.py").write_text(SLOW)
    exec(SLOW, names := {})
    finetune.Model(tiny.upstream(), names["Slow"](tiny.HIDDEN, 3)).save(tmp_path / "saved")
    with serving("saved", tmp_path, "--plugin", "slow.py", "--max-queue", "3") as server, ThreadPoolExecutor(9) as pool:

        def held(texts):
            (tmp_path / "hold").touch()
            (tmp_path / "busy").unlink(missing_ok=True)
            first = pool.submit(server.ask, "/predict", {"inputs": ["a"]})
            wait_until((tmp_path / "busy").exists)
            others = [pool.submit(server.ask, "/predict", {"inputs": [text]}) for text in texts]
            wait_until(lambda: server.metric("waiting_inputs") == len(texts))
            return first, *others

        waiting = held(["red", "fox", "owl"])
        assert server.ask("/predict", {"inputs": ["bee"]})[0] == 503
        (tmp_path / "hold").unlink()
        assert [each.result()[0] for each in waiting] == [200] * 4
        assert (server.metric("batch_inputs_count"), server.metric("batch_inputs_sum")) == (2, 4)

        (first,) = held([])
        leaving = http.client.HTTPConnection("127.0.0.1", server.port)
        leaving.request("POST", "/predict", '{"inputs": ["a"]}', {"Authorization": "Bearer k"})
        wait_until(lambda: server.metric("waiting_inputs") == 1)
        leaving.close()
        wait_until(lambda: server.metric("waiting_inputs") == 0)
        (tmp_path / "hold").unlink()
        assert first.result()[0] == 200

        waiting = held(["red", "a " * 7, "owl"])
        server.process.send_signal(signal.SIGTERM)
        time.sleep(0.3)
        (tmp_path / "hold").unlink()
        assert [each.result()[0] for each in waiting] == [200, 200, 500, 200]
        assert server.process.wait() == 0 and "secret" not in server.log.read_text()


def test_a_client_that_reads_nothing_does_not_keep_it_from_stopping(folder, tmp_path):
    (tmp_path / "soon.py").write_text("from finetune.serving import server\nserver._SECONDS_TO_READ_AN_ANSWER = 1")
    body = json.dumps({"inputs": ["a"] * 256, "top_k": 3, "probabilities": True}).encode()
    head = b"POST /predict HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer k\r\nContent-Length: %d\r\n\r\n" % len(body)
    with serving(folder / "onnx", tmp_path, "--plugin", "soon.py") as server, socket.socket() as stuck:
        stuck.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        stuck.connect(("127.0.0.1", server.port))
        stuck.sendall((head + body) * 70)
        counts = [0]
        while len(counts) < 3 or counts[-1] != counts[-2]:  # until its buffers are full
            time.sleep(0.3)
            counts.append(server.metric("batch_inputs_count"))
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: server.process.poll() is not None)
        assert counts[-1] < 70 and server.process.poll() == 0


def test_openais_client_reads_the_embeddings(tmp_path):
    finetune.Model(tiny.upstream(), heads.SimilarityHead(tiny.HIDDEN)).save(tmp_path / "saved")
    texts = ["the red fox", "one"]
    wanted = [each["embedding"] for each in finetune.load(tmp_path / "saved").predict(texts)]
    with serving(tmp_path / "saved", tmp_path) as server:
        client = openai.OpenAI(
            base_url=f"{server.url}/v1", api_key="k", http_client=openai.DefaultHttpxClient(trust_env=False)
        )
        for options in ({}, {"encoding_format": "float"}):
            answer = client.embeddings.create(model="any", input=texts, **options)
            assert [each.embedding for each in answer.data] == [pytest.approx(each, abs=1e-6) for each in wanted]
        assert answer.usage.total_tokens == 8
        with pytest.raises(openai.UnprocessableEntityError, match="16 dimensions"):
            client.embeddings.create(model="any", input="a", dimensions=4)
        status, refusal = server.ask("/predict", {"inputs": [["a"] * 257]})
        assert status == 422 and "Input 0 has 257 windows or texts" in refusal["error"]["message"]


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.usual("qa", "similarity", "multiple-choice", "ranking", "seq2seq")
def test_every_task_answers_the_input_that_info_shows(task, tmp_path):
    model = finetune.load(finetune.train(output=tmp_path / "run", **sample(task, tmp_path) | {"max_steps": 1}).output)
    with TestClient(make_app(model, "run", ServingSettings(), None)) as client:
        given = json.loads(
            json.dumps(client.get("/info").json()["input"]).replace('"...", ', '"a", ').replace("...", "red")
        )
        assert client.post("/predict", json={"inputs": [given]}).json() == json.loads(
            json.dumps(model.predict([given]))
        )
        if task == "classification":
            assert client.post("/predict", json={"inputs": [{"text": "a", "text_pair": "b"}]}).status_code == 422


def test_a_taken_port_and_an_empty_key_are_one_error(server, folder, capsys, monkeypatch):
    assert main(["serve", str(folder / "onnx"), "--port", str(server.port)]) == 1
    assert "Give another --port" in capsys.readouterr().err
    monkeypatch.setenv("FINETUNE_API_KEY", "")
    assert main(["serve", str(folder / "onnx")]) == 1
    assert "set but empty" in capsys.readouterr().err
