"""What earlier releases saved must open in this one. The fixtures are never written anew."""

import json
import shutil

import places
import pytest
import tiny

import finetune

FIXTURES = sorted((places.FIXTURES).glob("format-*"))
CONTRASTIVE = places.FIXTURES / "contrastive-run"  # format 3, with unlabelled texts and a hold-out that is yet to join


def expected(fixture):
    return json.loads((fixture / "expected.json").read_text())


def assert_predicts(folder, wanted):
    records = wanted["model"]
    found = finetune.load(folder, head_name=wanted.get("head_name")).predict([record["text"] for record in records])
    assert [each["label"] for each in found] == [record["label"] for record in records]
    assert [each["score"] for each in found] == pytest.approx([record["score"] for record in records], abs=1e-3)


def test_an_onnx_export_predicts_as_it_did():
    assert_predicts(places.FIXTURES / "onnx-1", expected(places.FIXTURES / "format-4"))


def test_an_onnx_export_with_prompts_predicts_as_it_did():
    wanted = expected(places.FIXTURES / "search-run")
    found = finetune.load(places.FIXTURES / "onnx-2").predict(wanted["inputs"])
    assert found == [pytest.approx(each, abs=1e-3) for each in wanted["predictions"]]


def test_there_is_a_fixture_for_the_present_format(tmp_path):
    tiny.classifier().save(tmp_path)
    assert FIXTURES[-1].name == f"format-{json.loads((tmp_path / 'finetune.json').read_text())['format_version']}"


@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: path.name)
def test_a_saved_model_predicts_as_it_did(fixture, monkeypatch):
    monkeypatch.chdir(fixture)  # an adapter's base model lies there
    assert_predicts("model", expected(fixture))


@pytest.mark.parametrize("fixture", [*FIXTURES, CONTRASTIVE], ids=lambda path: path.name)
def test_a_paused_run_ends_as_it_would_have(fixture, tmp_path, monkeypatch):
    shutil.copytree(fixture, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    finetune.resume("run")
    losses = [record["loss_train"] for record in tiny.metrics(tmp_path / "run") if "loss_train" in record]
    assert losses == pytest.approx(expected(fixture)["losses"], abs=1e-3)
    assert_predicts("run", expected(fixture))


@pytest.mark.parametrize("name", ["preference-run", "search-run"])  # format 5: on a 4-bit base; with mined negatives
def test_a_paused_run_of_another_task_ends_as_it_would_have(name, tmp_path, monkeypatch):
    shutil.copytree(places.FIXTURES / name, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    wanted = expected(tmp_path)
    finetune.resume("run")
    losses = [record["loss_train"] for record in tiny.metrics(tmp_path / "run") if "loss_train" in record]
    assert losses == pytest.approx(wanted["losses"], abs=1e-3)
    found = finetune.load("run").predict(wanted["inputs"])
    assert found == [pytest.approx(each, abs=1e-3) for each in wanted["predictions"]]
