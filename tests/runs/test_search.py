"""`finetune search`."""

import json
import shutil
import signal
import sys
import time
from functools import partial

import pytest
import tiny
from broken_runs import assert_same_model, end_at, launch, step_by_step
from report_pages import Page

import finetune
from finetune.cli import main
from finetune.cli.commands import command_parser
from finetune.runs.suggesting import Suggester
from finetune.settings.search_space import search_settings


@pytest.fixture(scope="module")
def options(tmp_path_factory, bert_folder):
    folder = tmp_path_factory.mktemp("data")
    files = {
        name: tiny.write_csv(folder / f"{name}.csv", tiny.rows(45, seed, 4))
        for seed, name in enumerate(("train", "dev"))
    }
    return {"model": bert_folder, **files, "recipe": "plain", "epochs": 3, "batch_size": 23, "head_lr": 1e-3}


@pytest.fixture(scope="module")
def whole(options, tmp_path_factory):
    return finetune.search(
        output=tmp_path_factory.mktemp("whole"), lr="8e-3..3e-2", trials=3, test=options["dev"], **options
    )


def told_by(folder):
    return json.loads((folder / "search.json").read_text())


def flags(options):
    return [str(each) for name, value in options.items() for each in (f"--{name.replace('_', '-')}", value)]


def settings_of(line):
    options = vars(command_parser().parse_args(["search", *line.split()]))
    del options["command"]
    return search_settings(options)


def test_lists_and_ranges_are_read_as_people_type_them():
    settings = settings_of(
        "--model a,b --train x.csv y.csv --lr 1e-5...1e-3 --epochs 2:4 --batch-size 8 16,32 --lora true false "
        "--lora-targets q v --lora-targets q --pooling mean,first --no-shuffle --fresh-head --time-limit 1:00:00"
    )
    assert settings.search["space"] == {
        "model": ["a", "b"],
        "lr": {"low": 1e-5, "high": 1e-3},
        "epochs": {"low": 2, "high": 4},
        "batch_size": [8, 16, 32],
        "lora": [True, False],
        "lora_targets": [["q", "v"], ["q"]],
        "pooling": ["mean", "first"],
    }
    assert (settings.model, settings.train, settings.lr, settings.lora) == ("a", ("x.csv", "y.csv"), None, False)
    assert (settings.shuffle, settings.fresh_head, settings.time_limit) == (False, True, None)
    assert settings.search["time_limit"] == "1:00:00"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--lr 1e-3..1e-5", "from the lower end"),
        ("--epochs 1.5 2", "whole numbers"),
        ("--warmup-ratio 0.1 3", "at most 1"),
        ("--pooling mean middle", "one of mean"),
        ("--lora-rank 4 8", "no effect without --lora"),
        ("--trials 0", "from 1"),
    ],
)
def test_a_bad_space_is_refused_at_once(line, message):
    with pytest.raises(finetune.FinetuneError, match=message):
        settings_of(line)


def test_the_first_trial_is_train_and_the_model_that_is_left_is_the_best_ones(whole, options, tmp_path):
    told = told_by(whole.output)
    first, best = told["trials"][0], told["trials"][told["best"] - 1]
    assert first["options"] == {} and len(told["trials"]) == 3
    assert first["score"] == finetune.train(output=tmp_path / "usual", **options).scores["accuracy"]
    assert best["score"] == max(each["score"] for each in told["trials"]) > first["score"]
    alone = finetune.train(output=tmp_path / "alone", **options, **best["options"])
    assert_same_model(whole.output, alone.output)
    assert whole.scores == alone.scores and whole.test_scores == pytest.approx(alone.scores)

    assert not [*whole.output.glob("trials/**/*.safetensors"), *whole.output.glob("trials/*/test_scores.json")]
    page = Page(whole.output / "comparison.html")
    assert told["verdict"] in page.text and all(
        f"--lr {each['options']['lr']}" in page.text for each in told["trials"][1:]
    )
    card = (finetune.export(whole.output, tmp_path / "export") / "README.md").read_text()
    assert f"| lr | {best['options']['lr']:.4g} |" in card


def test_a_lead_within_noise_is_called_so_and_a_short_list_is_tried_once_each(options, tmp_path):
    finetune.search(output=tmp_path, **options | {"epochs": 1, "weight_decay": [0.0, 1e-6]})
    told = told_by(tmp_path)
    assert sorted(each["options"].get("weight_decay", -1) for each in told["trials"]) == [-1, 0, 1e-6]
    assert told["best"] == 1 and "within noise" in told["verdict"]


def test_killed_and_paused_it_ends_the_same_and_tests_once(whole, options, tmp_path):
    command = ["search", *flags(options), "--lr", "8e-3..3e-2", "--trials", 3, "--test", options["dev"]]
    assert (
        end_at(tmp_path / "trials/1/checkpoints", *command, "--output", tmp_path, "--checkpoint-steps", 1)
        == -signal.SIGKILL
    )
    assert end_at(tmp_path / "best", "resume", tmp_path) == -signal.SIGKILL
    assert end_at(tmp_path / "trials/2/metrics.jsonl", "resume", tmp_path, number=signal.SIGTERM) == 75
    assert end_at(tmp_path / "trials/3/checkpoints", "resume", tmp_path) == -signal.SIGKILL
    for _ in range(2):
        assert finetune.resume(tmp_path).test_scores == whole.test_scores
    assert told_by(tmp_path)["trials"] == told_by(whole.output)["trials"]
    assert_same_model(tmp_path, whole.output)
    assert (tmp_path / "log.out").read_text().count(" On ") == 1


def test_it_moves_between_machines_by_its_mirror_and_takes_more_trials(whole, options, tmp_path):
    def start(**launch):
        shutil.rmtree(tmp_path / "run", ignore_errors=True)
        return finetune.search(
            output=tmp_path / "run", mirror=tmp_path / "mirror", lr="8e-3..3e-2", trials=2, **options, **launch
        )

    assert step_by_step(start)[1] > 6
    assert len(list((tmp_path / "mirror").rglob("0_Upstream"))) == 1
    shutil.copytree(tmp_path / "run", tmp_path / "outdated")
    assert finetune.resume(tmp_path / "run", trials=3).scores == whole.scores
    assert told_by(tmp_path / "run")["trials"] == told_by(whole.output)["trials"]
    assert_same_model(tmp_path / "run", whole.output)
    with pytest.raises(finetune.FinetuneError, match="the mirror has later folds or trials"):
        finetune.resume(tmp_path / "outdated")


def test_a_poor_trial_is_pruned_and_a_failed_one_does_not_end_the_search(options, tmp_path, capsys):
    def scripted(predictions, references):
        calls.append(None)
        trial = len(list(tmp_path.glob("trials/*")))
        if trial == 4:
            raise ValueError("It broke.")
        return {"quality": {1: 0.8, 2: 0.9}.get(trial, 0.1)}

    calls = []
    options = options | {"epochs": 5, "trial_batches": 0, "dev": tiny.rows(3), "evaluator": scripted}
    result = finetune.search(output=tmp_path, lr="1e-4..1e-3", trials=4, **options)
    assert [each["ending"] for each in told_by(tmp_path)["trials"]] == ["finished", "finished", "pruned", "failed"]
    assert (
        result.scores["quality"] == 0.9
        and "Trial 4 failed, and the search goes on: ValueError: It broke." in capsys.readouterr().err
    )
    assert tiny.metrics(tmp_path / "trials/3")[-1]["step"] < tiny.metrics(tmp_path / "trials/2")[-1]["step"]


def test_with_no_list_it_searches_around_the_defaults_and_only_a_leader_learns_the_hold_out(options, tmp_path):
    finetune.search(model=options["model"], train=options["train"], output=tmp_path, epochs=3, trials=3)
    told = told_by(tmp_path)
    assert told["space"].keys() == {"lr", "batch_size", "weight_decay"}
    assert told["space"]["lr"]["low"] < told["first"]["lr"] < told["space"]["lr"]["high"]
    for number, trial in enumerate(told["trials"][1:], 1):
        leads = trial["score"] > max(each["score"] for each in told["trials"][:number])
        assert trial["ending"] == ("finished" if leads else "outscored")
    assert "scored_step" in json.loads((tmp_path / "scores.json").read_text())


@pytest.mark.parametrize("folds", [None, 2])
def test_the_time_limit_ends_the_search_with_its_best_model(folds, options, tmp_path, monkeypatch):
    now, options = time.time, options | {"folds": folds, "epochs": 1}
    begun = []

    def clock():
        begun.extend(() if begun else tmp_path.glob("trials/2/**/metrics.jsonl"))
        return now() + 3600 * bool(begun)

    monkeypatch.setattr(time, "time", clock)
    result = finetune.search(output=tmp_path, lr="8e-3..3e-2", time_limit="30m", **options)
    assert [path.name for path in (tmp_path / "trials").iterdir()] == ["1"]
    assert finetune.resume(tmp_path).scores == result.scores and len(told_by(tmp_path)["trials"]) == 1
    assert 3600 < told_by(tmp_path)["seconds"] < 4000


def test_models_and_folds_and_adapters_on_two_processes(options, tmp_path):
    other = tiny.save_pretrained(tmp_path / "other", "distilbert")
    arguments = flags({key: options[key] for key in ("train", "recipe")} | {"max_steps": 1, "folds": 2})
    process = launch(
        "search",
        *arguments,
        "--model",
        options["model"],
        other,
        "--lora",
        "--output",
        tmp_path / "run",
        "--processes",
        2,
    )
    errors = process.communicate(200)[1]
    assert process.returncode == 0, errors
    told = told_by(tmp_path / "run")
    assert [each["options"] for each in told["trials"]] == [{}, {"model": str(other)}]
    assert json.loads((tmp_path / "run/folds.json").read_text())["scores"]["accuracy"] == max(
        each["score"] for each in told["trials"]
    )
    assert finetune.load(tmp_path / "run").predict(["red cat"], min_precision=0.01)


def test_later_suggestions_follow_the_scores():
    space, trials = {"lr": {"low": 1e-6, "high": 1.0}}, []
    for number in range(1, 41):
        options = Suggester(space, trials, -1, 0).next_options({})
        error = abs(options["lr"] ** 0.1 - 1e-3**0.1)
        trials.append({"number": number, "options": options, "score": error, "curve": [], "ending": "finished"})
    assert sum(1e-4 < each["options"]["lr"] < 1e-2 for each in trials[10:]) >= 16  # a third, by chance


def test_what_would_fail_later_fails_before_any_trial(options, tmp_path, monkeypatch, capsys):
    start = partial(finetune.search, output=tmp_path / "run", model=options["model"], train=options["train"])
    for change, message in [
        ({"metric": ["accuracy", "mcc"]}, "--metric cannot be searched"),
        ({"seed": [0, 1], "folds": 2}, "would deal other folds"),
        ({"dev_fraction": 0}, "needs rows to score"),
        ({"model": [options["model"], tmp_path / "absent"]}, "absent"),
        ({"train": [[options["train"]], [options["dev"]]]}, "scored on other rows"),
    ]:
        with pytest.raises(finetune.FinetuneError, match=message):
            start(**change)
    monkeypatch.setitem(sys.modules, "optuna", None)
    assert main(["search", *flags(options), "--output", str(tmp_path / "run")]) == 1
    assert "pip install" in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_an_adapters_options_are_searched_when_lora_is_always_on():
    space = settings_of("--lora --lora-rank 2 4").search["space"]
    assert Suggester(space, [], 1, 0).next_options({"lora_rank": 2}) == {"lora_rank": 4}


def test_overwriting_spares_every_model_of_the_list(whole, options, tmp_path):
    mine = shutil.copytree(whole.output, tmp_path / "mine")
    with pytest.raises(finetune.FinetuneError, match="would delete --model"):
        finetune.search(output=mine, overwrite=True, **options | {"model": [options["model"], mine]})
    assert_same_model(mine, whole.output)
