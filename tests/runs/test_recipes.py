"""Which recipe a run from files gets, and that each keeps the promises of a run."""

import itertools
import json
import os
import re
import shutil
import signal
from types import SimpleNamespace

import pytest
import tiny
import torch
from every_task import sample, steps, without_head_dropout
from resumable import evaluated_steps, saved_bits

import finetune
import heads
from finetune.objective import Objective
from finetune.tasks.shared.pooled.fitting import FittedStart
from finetune.tasks.shared.pooled.linear import Fitter
from finetune.training.selection import Latest, Selection

FEW, MANY = tiny.rows(30), tiny.rows(99)
UNLABELLED = [{"text": row["text"]} for row in tiny.rows(40, seed=5)]
QUICK = {"epochs": 3, "batch_size": 16, "lr": 1e-3}


@pytest.fixture(autouse=True)
def few_means_fewer(monkeypatch):
    monkeypatch.setattr("finetune.runs.recipe._FEW_ROWS", 50)
    monkeypatch.setattr("finetune.runs.recipe._FEW_ROWS_A_CLASS", 30)


@pytest.fixture
def train(bert_folder, tmp_path):
    def run(rows, name="run", **options):
        file = tiny.write_csv(tmp_path / "train.csv", rows)
        return finetune.train(**{"model": bert_folder, "train": file, "output": tmp_path / name} | QUICK | options)

    return run


@pytest.fixture
def embedding_model(bert_folder, tmp_path):
    folder = shutil.copytree(bert_folder, tmp_path / "embedder")
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode_mean_tokens": true}')
    return folder


def log(run):
    return (run.output / "log.out").read_text()


def recipe_line(run):
    (line,) = (line.partition("Recipe: ")[2] for line in log(run).splitlines() if "Recipe: " in line)
    return line


def saved(run, name):
    return json.loads((run.output / name).read_text())


@pytest.mark.parametrize(
    ("rows", "options", "said"),
    [
        (FEW, {}, "contrastive training with the classes' names, then a fitted head, since there are 30 rows,"),
        (
            [row | {"label": f"c{len(row['label']) + len(row['text']) % 2}"} for row in FEW],
            {},
            "contrastive training, ",
        ),
        (MANY, {}, "a head fitted on the pretrained model, then ordinary training, since there are 99 rows,"),
        (FEW, {"head_lr": 0.01}, "ordinary training, since --head-lr is given."),
        (FEW, {"label_smoothing": 0}, "ordinary training, since --label-smoothing is given."),
        (FEW, {"freeze_upstream": True}, "ordinary training, since --freeze-upstream is given."),
        (FEW, {"body": "cnn"}, "ordinary training, since the head has fresh layers of its own."),
        ([{"text": row["text"], "text_pair": "a", "label": row["label"]} for row in FEW], {}, "the rows are pairs."),
        (FEW, {"recipe": "plain"}, "plain, since --recipe plain is given."),
    ],
)
def test_one_line_says_what_was_chosen_and_why(rows, options, said, train):
    assert said in recipe_line(train(rows, **options | {"epochs": 1}))


def test_the_time_left_does_not_count_the_fitting_of_the_start(train, monkeypatch):
    clock, fit_head = SimpleNamespace(now=0, monotonic=lambda: clock.now + next(ticks)), FittedStart.fit_head
    ticks = itertools.count()

    def for_ten_hours(*given):
        clock.now += 36_000
        return fit_head(*given)

    monkeypatch.setattr("finetune.tracking.console.time", clock)
    monkeypatch.setattr(FittedStart, "fit_head", for_ten_hours)
    assert "1.00 steps/s" in next(line for line in log(train(MANY, epochs=1)).splitlines() if "steps/s" in line)


def test_a_trained_head_is_not_fitted_anew(train):
    first = train(FEW, "first")
    second = train(FEW[:12], model=first.output, lr=0, head_lr=0)
    assert "the model brings a trained head" in recipe_line(second)
    assert saved_bits(second.output) == saved_bits(first.output)


def test_the_plain_recipe_is_what_a_script_does(train, bert_folder, tmp_path):
    run = train(FEW, recipe="plain", dev_fraction=0)
    torch.manual_seed(0)
    model = finetune.Model(finetune.Upstream(bert_folder), heads.ClassificationHead(tiny.HIDDEN, tiny.LABELS))
    finetune.Trainer(model, FEW, output=tmp_path / "script", head_lr=2e-3, **QUICK).fit()
    assert saved_bits(run.output) == saved_bits(tmp_path / "script")


def test_only_an_embedding_model_gets_the_short_schedule_and_keeps_its_tables(train, embedding_model, bert_folder):
    def epochs(model, name):
        with pytest.raises(finetune.Paused):
            train(MANY, name, model=model, epochs=None, batch_size=1, until="2001-01-01")
        return int(re.search(r"\((\d+) epochs", (embedding_model.parent / name / "log.out").read_text())[1])

    assert epochs(embedding_model, "short") == 7
    assert epochs(bert_folder, "usual") == 10

    def table(folder):
        return finetune.Upstream(folder).transformer.get_input_embeddings().weight

    assert torch.equal(table(train(MANY, model=embedding_model).output / "0_Upstream"), table(bert_folder))
    asked = train(MANY, "asked", model=embedding_model, module_lr={"embeddings": 1e-3})
    assert not torch.equal(table(asked.output / "0_Upstream"), table(bert_folder))


@pytest.mark.parametrize(("given", "used"), [(None, 0.1), (0, 0), (0.2, 0.2)])
def test_label_smoothing_is_the_recipes_unless_it_is_given(given, used, train, tmp_path, monkeypatch):
    without_head_dropout(monkeypatch)
    options = {"model": tiny.save_pretrained(tmp_path / "still"), "lr": 0, "head_lr": 0, "dev_fraction": 0}
    run = train(FEW, label_smoothing=given, epochs=1, batch_size=30, **options)
    found = finetune.load(run.output).predict([row["text"] for row in FEW], probabilities=True)
    logits = torch.tensor([list(record["probabilities"].values()) for record in found]).log()
    expected = torch.nn.functional.cross_entropy(logits, torch.arange(30) % 3, label_smoothing=used)
    assert steps(run.output)[0][0] == pytest.approx(float(expected), rel=1e-4)


def test_other_tasks_still_take_a_label_smoothing_of_zero(tmp_path):
    assert finetune.train(output=tmp_path / "run", label_smoothing=0.0, **sample("regression", tmp_path)).steps == 3


def test_contrastive_training_learns_what_the_frozen_model_cannot_tell(train, tmp_path):
    test = tiny.write_csv(tmp_path / "test.csv", tiny.rows(150, seed=9, longest=6))
    options = {"test": test, "epochs": 25, "lr": 1e-2, "layer_decay": 1}
    frozen = train(tiny.rows(45, longest=6), "frozen", **options | {"epochs": 2, "lr": 0})
    tuned = train(tiny.rows(45, longest=6), **options)
    assert "contrastive" in recipe_line(tuned)
    assert frozen.test_scores["accuracy"] < 0.8 < 0.9 < tuned.test_scores["accuracy"]


@pytest.mark.parametrize("rows", [FEW, MANY], ids=["contrastive", "fitted"])
def test_a_small_hold_out_is_scored_unseen_and_then_learnt(rows, train, monkeypatch):
    rows = list({row["text"]: row for row in rows}.values())
    trained, sizes, accumulate, fit = [], [], Objective.accumulate, Fitter.classes

    def watched(objective, batches, backward):
        ids = [example["input_ids"] for batch in batches for example in batch.examples]
        trained.append({" ".join(tiny.VOCABULARY[token] for token in each[1:-1]) for each in ids})
        return accumulate(objective, batches, backward)

    monkeypatch.setattr(Objective, "accumulate", watched)
    monkeypatch.setattr(Fitter, "classes", lambda *given: sizes.append(len(given[1])) or fit(*given))
    run = train(rows)

    lines = log(run).partition("Held out: ")[2].splitlines()[0].split("; ")
    held = {rows[int(each.rstrip(".").split()[-1]) - 2]["text"] for each in lines}
    assert len(held) == round(len(rows) / 10)
    assert f"These scores are from the {len(held)} held-out examples" in log(run)
    assert len(trained) == run.steps
    scored_step = saved(run, "scores.json")["scored_step"]
    assert max(evaluated_steps(run.output)) == scored_step < run.best_step == run.steps
    assert not held & set().union(*trained[:scored_step])
    assert {row["text"] for row in rows} <= set().union(*trained[scored_step:])
    names = 3 * ("contrastive" in recipe_line(run))
    assert sizes[0] == len(rows) - len(held) + names
    assert sizes[-1] == (len(rows) + names if names else sizes[0])


@pytest.mark.parametrize(
    "options", [{"dev_fraction": 0.1}, {"metric": "loss"}, {"patience": 2}, {"epochs": 1}], ids=str
)
def test_an_option_about_the_hold_out_keeps_it_apart(options, train):
    run = train(FEW, **options)
    assert f"choose the model, and are not learnt (--{next(iter(options)).replace('_', '-')})" in recipe_line(run)
    assert "scored_step" not in saved(run, "scores.json")


def test_a_hold_out_that_is_large_enough_chooses_the_model(train, monkeypatch):
    monkeypatch.setattr("finetune.runs.recipe._ENOUGH_TO_CHOOSE_BY", 5)
    run = train(MANY)
    assert recipe_line(run).endswith("held-out rows choose the model, and are not learnt.")
    assert max(evaluated_steps(run.output)) == run.steps


def test_the_report_and_the_card_say_which_model_was_scored(train, tmp_path):
    run = train(FEW)
    step = saved(run, "scores.json")["scored_step"]
    assert f"the model of step {step}, before it learnt these rows" in (run.output / "report.html").read_text()
    finetune.export(run.output, tmp_path / "export")
    assert f"The dev scores are those of step {step}," in (tmp_path / "export/README.md").read_text()


def test_the_start_is_kept_where_training_spoils_it(train, tmp_path):
    dev = tiny.write_csv(tmp_path / "dev.csv", MANY)
    start, spoilt = train(MANY, "start", dev=dev, lr=0, head_lr=0, epochs=1), train(MANY, dev=dev, lr=3)
    assert (spoilt.best_step, spoilt.scores) == (0, start.scores)
    assert saved_bits(spoilt.output) == saved_bits(start.output)
    assert "Training did not improve on the start" in log(spoilt)


def test_a_hold_out_too_small_to_choose_by_still_shows_a_spoilt_model(train):
    rows = tiny.rows(600, longest=3)
    start = train(rows, "start", lr=0, head_lr=0, epochs=1, dev_fraction=0, batch_size=64)
    spoilt = train(rows, lr=3, batch_size=64)
    assert "Training made the model worse" in log(spoilt)
    assert spoilt.best_step == 0
    weights = [tiny.weights(finetune.Model.load(run.output)) for run in (spoilt, start)]
    torch.testing.assert_close(*weights, rtol=0, atol=0.02)  # a head that is fitted on every row
    assert finetune.resume(spoilt.output, epochs=6, lr=1e-3, allow_changes=True).steps == spoilt.steps


@pytest.mark.parametrize("rows", [FEW, MANY], ids=["contrastive", "fitted"])
def test_a_model_that_collapses_after_its_score_is_not_handed_over(rows, train, monkeypatch):
    rows = [row | {"text": f"{tiny.WORDS[row['label']][0]} " * 12 + row["text"]} for row in rows]
    monkeypatch.setattr("finetune.training.assembly.Latest", lambda *given, **_: Latest(*given, 0, noise=0.1))
    sound, accumulate, steps_taken = train(rows, "sound"), Objective.accumulate, itertools.count(1)

    def collapsing(objective, batches, backward):
        if next(steps_taken) == sound.steps:
            for weight in objective.model.upstream.parameters():
                weight.detach().zero_()
        return accumulate(objective, batches, backward)

    monkeypatch.setattr(Objective, "accumulate", collapsing)
    spoilt = train(rows)
    assert [log(run).count("Training made the model worse") for run in (sound, spoilt)] == [0, 1]
    assert (spoilt.best_step, spoilt.scores) == (saved(sound, "scores.json")["scored_step"], sound.scores)
    found = finetune.load(spoilt.output).predict([row["text"] for row in rows])
    assert {each["label"] for each in found} == {row["label"] for row in rows}


@pytest.mark.parametrize(
    ("pearson", "loss", "are_learnt", "is_spoilt"),
    [(0.5, 0.5, False, 0), (0.5, 9.9, False, 1), (0.7, 9.9, False, 0), (0.7, 9.9, True, 1), (0.0, 0.2, False, 1)],
)
def test_a_far_higher_loss_shows_harm_unless_the_score_on_unseen_rows_rose(pearson, loss, are_learnt, is_spoilt):
    first, resumed = (Latest("pearson", True, patience=0, noise=0.5) for _ in range(2))
    first.consider({"pearson": 0.6, "loss": 0.2}, step=0)
    resumed.load_state_dict(first.state_dict())
    resumed.compare_with_start({"pearson": pearson, "loss": loss}, are_learnt)
    assert resumed.misses == is_spoilt


def test_the_log_names_the_classes_that_the_hold_out_lacks(train):
    run = train([*MANY, {"text": "so very", "label": "rare"}], epochs=1)
    assert "lack 1 of the 4 classes, so the dev scores say nothing about them: 'rare'." in log(run)


@pytest.mark.parametrize(("breaks_ties", "best"), [(True, 2), (False, 1)])
def test_a_tie_goes_to_the_lower_loss(breaks_ties, best):
    selection = Selection("accuracy", True, patience=0, breaks_ties=breaks_ties)
    for step, (accuracy, loss) in enumerate([(0.9, 0.5), (0.9, 0.3), (0.9, 0.4), (0.8, 0.1)], 1):
        if selection.consider(scores := {"accuracy": accuracy, "loss": loss}, step):
            selection.saved_scores = scores
    assert selection.best_step == best


def test_a_run_keeps_the_lowest_loss_of_its_best_scores(train, tmp_path):
    rows = tiny.rows(150, longest=3)
    run = train(rows, dev=tiny.write_csv(tmp_path / "dev.csv", rows[:6]), epochs=4)
    scored = [record for record in tiny.metrics(run.output) if "loss_dev" in record]
    tied = [record for record in scored if record["eval_accuracy_dev"] == run.scores["accuracy"]]
    assert run.best_step == min(tied, key=lambda record: record["loss_dev"])["step"] > tied[0]["step"]


CASES = {
    "contrastive": (FEW, {"unlabelled": UNLABELLED}),
    "fitted": (MANY, {"batch_size": 70}),
    "lora": (FEW, {"lora": True, "lora_rank": 2, "ema_decay": 0.5}),
}


@pytest.mark.parametrize(("rows", "options"), CASES.values(), ids=CASES)
@pytest.mark.usual("contrastive", "fitted")
def test_a_run_that_pauses_wherever_it_can_ends_bit_for_bit_the_same(rows, options, train, tmp_path):
    options = options | {"epochs": 2}
    whole = train(rows, "whole", **options)
    for _ in range(whole.steps + 1):
        with pytest.raises(finetune.Paused):
            train(rows, resume=True, until="2001-01-01", **options)
    broken = train(rows, resume=True, **options)
    assert (saved_bits(broken.output), broken.scores) == (saved_bits(whole.output), whole.scores)
    assert tiny.metrics(broken.output) == tiny.metrics(whole.output)


@pytest.mark.parametrize(("name", "call"), [("vectors_of", 1), ("fit_head", 2), ("vectors_of", 3)])
def test_a_signal_pauses_a_run_while_its_head_is_fitted(name, call, train, monkeypatch):
    whole, calls = train(FEW, "whole", unlabelled=UNLABELLED), []
    method = getattr(FittedStart, name)

    def signalled(*given):
        if len(calls) + 1 == call:
            os.kill(os.getpid(), signal.SIGTERM)
        calls.append(method(*given))
        return calls[-1]

    with monkeypatch.context() as patch, pytest.raises(finetune.Paused, match="SIGTERM"):
        patch.setattr(FittedStart, name, signalled)
        train(FEW, unlabelled=UNLABELLED)
    assert len(calls) == call
    assert calls[-1] is None or calls[-1] is False  # it was cut short
    resumed = finetune.resume(whole.output.with_name("run"))
    assert (saved_bits(resumed.output), tiny.metrics(resumed.output)) == (
        saved_bits(whole.output),
        tiny.metrics(whole.output),
    )


def test_any_split_of_a_contrastive_batch_gives_the_same_update(train, tmp_path, monkeypatch):
    without_head_dropout(monkeypatch)
    options = {"model": tiny.save_pretrained(tmp_path / "still"), "class_weights": "balanced"}
    whole = train(FEW[:28], "whole", **options)
    splits = [{"batch_size": 2, "accumulation_steps": 8}, {"max_tokens": 30}, {"execution": "plain"}]
    for place, split in enumerate(splits):
        found = train(FEW[:28], f"split-{place}", **options | split)
        torch.testing.assert_close(steps(found.output), steps(whole.output), rtol=1e-3, atol=1e-5)


def test_a_paused_run_does_not_change_its_recipe(train, tmp_path):
    for name, recipe in (("auto", "auto"), ("plain", "plain")):
        with pytest.raises(finetune.Paused):
            train(FEW, name, recipe=recipe, until="2001-01-01")
    with pytest.raises(finetune.FinetuneError, match="recipe"):
        finetune.resume(tmp_path / "auto", recipe="plain")
    resumed = finetune.resume(tmp_path / "plain", recipe="auto")
    assert saved_bits(resumed.output) == saved_bits(train(FEW, recipe="plain").output)


def test_a_finished_run_that_has_learnt_its_hold_out_can_be_made_longer(train):
    first = train(FEW)
    longer = finetune.resume(first.output, epochs=5)
    assert longer.best_step == longer.steps > first.steps
    assert longer.scores == first.scores
    assert saved(longer, "scores.json")["scored_step"] < first.steps


def test_a_dev_file_that_is_given_on_resuming_is_scored_and_never_learnt(train, tmp_path):
    first, dev = train(FEW), tiny.write_csv(tmp_path / "dev.csv", tiny.rows(12, seed=4))
    longer = finetune.resume(first.output, dev=dev, epochs=5, allow_changes=True)
    assert saved(longer, "finetune_report.json")["course"]["training data"].startswith("30 rows")
    assert "scored_step" not in saved(longer, "scores.json")
    assert longer.scores["loss"] == pytest.approx(finetune.load(longer.output).evaluate(dev)["loss"], rel=1e-4)


def test_contrastive_training_goes_on_with_more_rows_and_names_an_idle_option(train):
    train(FEW, epochs=2)
    longer = train(MANY[:45], resume=True, allow_changes=True, epochs=4, head_lr=0.1)
    assert (longer.skipped_steps, longer.best_step) == (0, longer.steps)
    assert steps(longer.output)[-1][1] > 0
    assert "no use for all that --head-lr sets" in log(longer)


def test_a_file_too_large_to_fit_the_head_on_is_not_trained_contrastively(train, monkeypatch):
    monkeypatch.setattr("finetune.runs.recipe.MOST_ROWS", 29)
    assert "ordinary training, since the training file is large" in recipe_line(train(FEW, epochs=1))


def test_a_class_with_one_row_and_one_with_none_are_trained_on(train, tmp_path):
    (names := tmp_path / "names.txt").write_text("animal\ncolour\nnumber\nred\nblue\n")
    rows = [row | {"label": tiny.LABELS.index(row["label"])} for row in FEW] + [{"text": "red red", "label": 3}]
    run = train(rows, label_names=names, task="classification")
    assert run.skipped_steps == 0
    assert finetune.load(run.output).predict(["red red"])[0]["label"] == "red"
