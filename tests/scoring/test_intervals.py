"""Intervals against scipy's, and against the truth of simulated rows."""

import math

import intervals as simulation
import numpy as np
import pytest
import tiny
from every_task import sample
from scipy import stats

import finetune
from evaluators import ClassificationEvaluator, RegressionEvaluator
from finetune.prediction.base import evaluation_of
from finetune.prediction.evaluation import Request
from finetune.scoring.judging import resample, scores_by


def resampled(evaluator, pairs, rows=()):
    name = evaluator.metric
    return resample(evaluator, name, scores_by(evaluator, pairs)[name], pairs, rows, evaluator.resamples)


def answers(right, count):
    return [("a" if place < right else "b", "a") for place in range(count)]


@pytest.mark.parametrize(("right", "count"), [(8, 8), (0, 5), (7, 8), (41, 50), (150, 200)])
def test_an_accuracy_has_wilsons_interval(right, count):
    wanted = stats.binomtest(right, count).proportion_ci(method="wilson")
    assert resampled(ClassificationEvaluator(), answers(right, count)).interval() == pytest.approx(wanted, abs=1e-9)


@pytest.mark.parametrize("metric", ["pearson", "rmse"])
def test_other_scores_agree_with_a_bootstrap(metric):
    draw, evaluator = simulation.numbers(np.random.default_rng(1), 100), RegressionEvaluator(metric)
    wanted = stats.bootstrap(
        (draw.predictions[0], draw.references),
        lambda found, true: (
            stats.pearsonr(found, true)[0] if metric == "pearson" else np.mean((found - true) ** 2) ** 0.5
        ),
        paired=True,
        vectorized=False,
        n_resamples=1000,
        random_state=0,
    ).confidence_interval
    found = resampled(evaluator, simulation.pairs_of(draw, 0)).interval()
    assert found == pytest.approx(wanted, abs=0.15 * (wanted.high - wanted.low))


def test_copies_within_a_group_do_not_narrow_the_interval():
    pairs, evaluator = answers(16, 20), ClassificationEvaluator()
    alone, ungrouped = resampled(evaluator, pairs).interval(), resampled(evaluator, pairs * 10).interval()
    grouped = resampled(evaluator, pairs * 10, [{"group": f"g{place % 20}"} for place in range(200)]).interval()
    assert grouped == pytest.approx(alone, abs=0.04)
    assert ungrouped.high - ungrouped.low < (alone.high - alone.low) / 2


def test_intervals_cover_the_truth_and_equal_models_are_seldom_called_different():
    covered, alarms = simulation.simulate(simulation.Case(ClassificationEvaluator(), simulation.classes, 40), 200)
    assert 0.92 <= covered <= 0.98
    assert 0.01 <= alarms <= 0.08


def test_a_difference_is_paired():
    evaluator = ClassificationEvaluator()
    better, worse = resampled(evaluator, answers(60, 100)), resampled(evaluator, answers(50, 100))
    wanted = stats.ttest_rel(np.arange(100) < 60, (np.arange(100) < 50).astype(float)).confidence_interval()
    lead = better.lead_over(worse)
    assert (lead.low, lead.high) == pytest.approx(wanted, abs=0.005)
    assert lead.is_clear and better.interval().low < worse.interval().high
    assert better.lead_over(worse, rivals=10).low < lead.low
    assert not better.lead_over(resampled(evaluator, answers(56, 100))).is_clear  # a sign test gives 0.125


def test_a_users_evaluator_is_called_again_only_if_it_asks(tmp_path):
    class Counting(ClassificationEvaluator):
        calls = 0

        def evaluate(self, predictions, references):
            self.calls += 1
            return super().evaluate(predictions, references)

    predictor, rows = finetune.Predictor(tiny.classifier()), tiny.rows(12)
    once, asking = Counting(), Counting()
    asking.resamples = 50
    assert "accuracy_ci95_low" not in predictor.evaluate(rows, once) and once.calls == 1
    assert predictor.evaluate(rows, asking) == predictor.evaluate(rows) and asking.calls == 13


def test_the_chosen_score_has_its_interval_wherever_it_is_read(tmp_path, bert_folder, capsys):
    file = tiny.write_csv(tmp_path / "rows.csv", tiny.rows(18))
    options = {"model": bert_folder, "train": file, "dev": file, "test": file, "max_steps": 2}
    result = finetune.train(output=tmp_path / "run", metric="f1_macro", **options)
    low, high = (result.scores[f"f1_macro_ci95_{end}"] for end in ("low", "high"))
    assert low < result.scores["f1_macro"] <= high and "accuracy_ci95_low" not in result.scores
    assert result.test_scores == pytest.approx(result.scores)
    assert capsys.readouterr().err.count(f"(95%: {low:.4f} to {high:.4f})") >= 3
    assert (result.output / "report.html").read_text().count(f"95%: {low:.4f} to {high:.4f}") == 4
    assert f"{low:.4g} to {high:.4g}" in (finetune.export(result.output, tmp_path / "out") / "README.md").read_text()


def test_a_loss_has_the_interval_of_its_rows_losses_at_any_batch_size():
    model, rows = tiny.classifier(), tiny.rows(20)
    each = [finetune.Predictor(model).evaluate([row])["loss"] for row in rows]
    reach = stats.t.ppf(0.975, 19) * stats.sem(each) / np.mean(each)
    for size in (3, 32):
        scores = finetune.Predictor(model, batch_size=size).evaluate(rows, "loss")
        assert math.log(scores["loss_ci95_high"] / scores["loss"]) == pytest.approx(reach, rel=1e-3)


@pytest.mark.parametrize("task", ["classification", "tagging"])
def test_the_groups_of_training_are_those_of_a_scored_file(task, tmp_path, bert_folder):
    rows = tiny.rows(12)
    if task == "tagging":
        words = [row["text"].split() for row in rows]
        rows = [{"words": each, "tags": ["O" if word < "m" else "B-X" for word in each]} for each in words]
    rows = [row | {"customer": f"c{place}"} for place, row in enumerate(rows)]
    options = {"model": bert_folder, "max_steps": 1, "group_column": "customer", "task": task}
    model = finetune.load(finetune.train(train=rows, dev=rows, output=tmp_path / "run", **options).output)
    pandas = pytest.importorskip("pandas")
    copies = pandas.DataFrame(rows * 20)

    def width(table, **reading):
        low, high = (value for name, value in model.evaluate(table, **reading).items() if "_ci95_" in name)
        return high - low

    assert width(copies) == width(copies.rename(columns={"customer": "user"}), group_column="user")
    assert width(copies) > 2 * width(copies.drop(columns="customer"))


def test_many_rows_are_scored_about_twice_and_get_nearly_wilsons_interval(monkeypatch):
    evaluator, scored = ClassificationEvaluator(), []
    evaluate = evaluator.evaluate
    monkeypatch.setattr(ClassificationEvaluator, "evaluate", lambda _, *both: scored.append(both[0]) or evaluate(*both))
    wanted = stats.binomtest(9000, 10_000).proportion_ci(method="wilson")
    assert resampled(evaluator, answers(9000, 10_000)).interval() == pytest.approx(wanted, abs=1e-3)
    assert sum(map(len, scored)) == 20_000


def test_a_grouped_interval_does_not_rise_with_the_first_mistake():
    rows = [{"group": f"g{place % 15}"} for place in range(60)]
    perfect, flawed = (resampled(ClassificationEvaluator(), answers(right, 60), rows).interval() for right in (60, 59))
    assert flawed.low < perfect.low + 0.05


def test_the_pieces_of_long_texts_stay_in_their_rows_groups(tmp_path):
    options = sample("causal-lm", tmp_path) | {"max_length": 8, "max_steps": 1}
    model = finetune.load(finetune.train(output=tmp_path / "run", **options).output)
    rows = [{"text": f"{row['text']} " * 8, "group": row["label"]} for row in tiny.rows(12)]
    assert evaluation_of(model, rows, Request(), {}).scorer.resampled.groups == 3
