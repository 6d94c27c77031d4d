"""Fills the templates. Every value is escaped, and the page's policy allows nothing but its own style sheet."""

import base64
import hashlib
import time
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import jinja2
from markupsafe import Markup

from finetune.reports import comparison, facts, wording
from finetune.reports.charts import COLOURS
from finetune.reports.curves import comparison_charts, run_charts
from finetune.reports.records import RunRecord
from finetune.reports.scores import score_sets
from finetune.reports.searches import trial_rows
from finetune.reports.trust import trust_of
from finetune.run_files import REPORT_OPENING, Search

_TEMPLATES = Path(__file__).with_name("templates")


def run_page(run: RunRecord) -> str:
    charts, other_charts = run_charts(run)
    settings, default_settings = facts.chosen_settings(run)
    return _render(
        "run.html",
        title=run.name,
        run=run,
        status=run.status,
        subtitle=facts.subtitle(run),
        tiles=facts.tiles(run),
        charts=charts,
        other_charts=other_charts,
        trust=trust_of(run),
        sides={
            "Dev": score_sets(run.scores),
            "Out of fold": score_sets(run.folds.get("scores", {})),
            "Test": score_sets(run.test_scores),
        },
        tag_colours=_tag_colours(run),
        settings=settings,
        default_settings=default_settings,
        fact_groups=facts.fact_groups(run),
    )


def comparison_page(runs: Sequence[RunRecord], search: Search | None = None) -> str:
    names = [f"trial {run.name}" for run in runs] if search else comparison.run_names(runs)
    differences, shared_settings = comparison.setting_rows(runs)
    return _render(
        "comparison.html",
        title=f"A search of {len(search['trials'])} trials" if search else f"{len(runs)} runs compared",
        search=search,
        trials=search and trial_rows(search),
        names=names,
        colours=COLOURS,
        have_same_dev_data=bool(search) or comparison.have_same_dev_data(runs),
        scores=comparison.score_rows(runs),
        progress=comparison.progress_rows(runs),
        charts=comparison_charts(runs, names),
        classes=comparison.class_rows(runs),
        differences=differences,
        shared_settings=shared_settings,
    )


def _tag_colours(run: RunRecord) -> dict[str, int]:
    shown = [*run.shown["examples"], *run.folds.get("examples", ())]
    items = (item for each in shown if each["kind"] in ("entities", "tags") for item in each["items"])
    pieces = (piece for item in items for side in ("expected", "predicted") for piece in item[side] or ())
    labels = sorted({piece["label"] for piece in pieces if "label" in piece})
    return {label: place % COLOURS for place, label in enumerate(labels)}


def _breakable(name: str) -> Markup:
    """Lets a long_label_like_this wrap between its words. `join` escapes them."""
    return Markup("_<wbr>").join(name.split("_"))


def _render(template: str, **values: object) -> str:
    written = time.strftime("%Y-%m-%d %H:%M %Z")
    return REPORT_OPENING + _environment().get_template(template).render(values, written=written)


@cache
def _environment() -> jinja2.Environment:
    """Kept, since compiling the templates takes much longer than filling them."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    style = (_TEMPLATES / "style.css").read_text(encoding="utf-8")
    environment.globals |= {
        "style": style,
        "style_hash": base64.b64encode(hashlib.sha256(style.encode()).digest()).decode(),
    }
    environment.filters |= {"number": wording.number, "percent": wording.percent, "breakable": _breakable}
    environment.tests["finite"] = wording.is_finite
    return environment
