"""Words to windows of tokens, and the windows' scores to one tag for each word."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from evaluators import Evaluator
from evaluators.tagging import Entity, TaggingEvaluator, entities_of
from finetune.errors import FinetuneError
from finetune.notices import Notices, noticing
from finetune.schema import Example, Pairs, Record, Row, Scored, Shown
from finetune.scoring.calibration import Answers
from finetune.tasks.codec import Arrays, CalibratedCodec, about
from finetune.tasks.tagging.confidence import Chances, joins_of
from finetune.tasks.tagging.rows import TaggedText, parse_row
from finetune.tasks.tagging.schemes import check_entity_tags, in_scheme
from finetune.tasks.tagging.spellings import respellings
from finetune.tasks.tagging.windows import WordWindows
from finetune.texts import clipped, origin_of, spread
from heads.labels import IGNORED_LABEL
from heads.tags import ENTITY_TAG, best_path

_MOST_WRONG, _MOST_RIGHT = 20, 4
_MOST_TO_FIT = 500  # texts, since each temperature that is tried takes a pass over their words
_MOST_WORDS, _WORDS_BEFORE, _LONGEST_WORD = 60, 20, 60


class _Part(NamedTuple):
    """A window's scores, which wait for those of the rest of its text."""

    first_word: int
    scores: np.ndarray


class TaggingCodec(CalibratedCodec):
    """An example is one window, so that memory does not depend on a text's length. Decoding takes the whole text."""

    options = ("min_precision",)

    def evaluator(self) -> Evaluator:
        return TaggingEvaluator(entities=self.head["scheme"] != "plain")

    def encode(self, rows: Sequence[Row]) -> list[Row]:
        with noticing(len(rows)) as notices:
            return self._examples(list(parsed(rows, True, notices)), notices)

    def _examples(self, texts: list[TaggedText], notices: Notices) -> list[Row]:
        examples = []
        ids = {tag: number for number, tag in enumerate(self.head["tags"])}
        for text, windows in zip(texts, self.windows.cut([text.words for text in texts]), strict=True):
            tags = self._reference(text, notices)
            for tag in tags:
                if tag not in ids:
                    fault = f"The model has no tag {tag!r}, so such words count as mistakes and add nothing to the loss"
                    notices.add(fault, text.origin)
            for window in windows:
                judged = tags[window.judged.start : window.judged.stop]
                labels = [IGNORED_LABEL] * len(window.seen)
                labels[window.judged_part] = [ids.get(tag, IGNORED_LABEL) for tag in judged]
                place = {"first_word": window.judged.start, "skipped": window.judged_part.start}
                for_decoding = {"tags": judged, "is_whole": len(windows) == 1, **place}
                examples.append(window.example | {"labels": labels, "for_decoding": for_decoding})
        return examples

    def pairs(self, outputs: Arrays, targets: Arrays, examples: Sequence[Row]) -> Pairs:
        if not examples or "for_decoding" not in examples[0]:
            raise FinetuneError(
                "Tags are scored from rows of 'words' and 'tags'. Leave out collate_fn, or the batches."
            )
        pairs: Pairs = []
        for scores, example in zip(outputs, examples, strict=True):
            known = example["for_decoding"]
            scores = scores[known["skipped"] :][: len(known["tags"])]
            is_done = known["is_whole"] and not self.gives_details
            found = self.best_tags(scores) if is_done else _Part(known["first_word"], scores.copy())
            pairs.append((found, known["tags"]))
        return pairs

    def finish(self, pairs: Pairs) -> Pairs:
        texts = _by_text(pairs)
        return [self._joined(parts) if isinstance(parts[0][0], _Part) else parts[0] for parts in texts]

    def details(self, scored: Scored) -> Iterator[Row]:
        rows = zip(scored.rows, parsed(scored.rows, False, Notices()), strict=True)
        kept = ((row, text) for row, text in rows if text.words)
        for (row, text), parts, (tags, _) in zip(kept, _by_text(scored.decoded), scored.finished, strict=True):
            record = self._record(text, _scores_of(parts), tags, word_scores=True)
            found = {"text": text.text or " ".join(text.words), "words": text.words}
            yield about(row) | found | {"confidence": min(record["word_scores"])}

    def answers(self, pairs: Pairs) -> Answers:
        return self._answers(_by_text(pairs))

    def chances(self, pairs: Pairs) -> Answers:
        return self._answers(spread(_by_text(pairs), _MOST_TO_FIT))

    def _answers(self, texts: list[Pairs]) -> Answers:
        """Entities, or without a scheme each word's tag."""
        names, transitions, is_plain = self.head["tags"], self.head["transitions"], self.head["scheme"] == "plain"
        units = (lambda tags: [Entity(tag, i, i + 1) for i, tag in enumerate(tags)]) if is_plain else entities_of
        found, right = [], list[bool]()
        for parts in texts:
            given, wanted = map(units, self._joined(parts))
            found += [(_scores_of(parts), given)] if given else []
            right += map(set(wanted).__contains__, given)

        def scored(chances: Chances, given: list[Entity]) -> list[float]:
            if is_plain:
                return chances.of_tags([names.index(each.label) for each in given])
            return chances.of_entities(given, names, self._joins)

        def at(temperature: float) -> tuple[np.ndarray, np.ndarray]:
            each_text = (scored(Chances(scores, transitions, temperature), given) for scores, given in found)
            return np.array([score for each in each_text for score in each]), np.array(right, bool)

        return at

    @property
    def needs_to_withhold(self) -> dict[str, int]:
        return {"word_scores": self.head["scheme"] == "plain"}

    def sure_part(self, record: Record, least: float) -> tuple[object, Row]:
        tags = list(record["tags"])
        if "entities" not in record:
            sure = zip(tags, record["word_scores"], strict=True)
            return tags, {"tags": [tag if score >= least else None for tag, score in sure]}
        for (_, start, end), entity in zip(entities_of(record["tags"]), record["entities"], strict=True):
            if entity["score"] < least:
                tags[start:end] = [None] * (end - start)
        return record["entities"], {"entities": [e for e in record["entities"] if e["score"] >= least], "tags": tags}

    def doubts(self, scored: Scored) -> list[float]:
        """Of the word whose given tag is the least likely."""
        names, transitions = self.head["tags"], self.head["transitions"]
        texts = zip(_by_text(scored.decoded), scored.finished, strict=True)
        return [
            1 - min(Chances(_scores_of(parts), transitions, self.temperature).of_tags(list(map(names.index, tags))))
            for parts, (_, tags) in texts
        ]

    def as_row(self, item: object) -> Row:
        return {"text": item} if isinstance(item, str) else dict(item) if isinstance(item, Mapping) else {"words": item}

    def encode_inputs(self, inputs: Sequence[object], **options: int) -> list[Row]:
        texts = list(parsed(map(self.as_row, inputs), False, Notices()))
        # The task runs the windows itself, a few at a time, so there is nothing to collate here.
        return [
            {"input_ids": [0], "for_decoding": (text, windows)}
            for text, windows in zip(texts, self.windows.cut([text.words for text in texts]), strict=True)
        ]

    def decode(self, outputs: Arrays, examples: Sequence[Row] = (), **options: int) -> list[Record]:
        """`outputs` has the scores of each window of each text."""
        records = []
        for scores, (text, windows) in zip(outputs, (example["for_decoding"] for example in examples), strict=True):
            parts = [each[window.judged_part] for each, window in zip(scores, windows, strict=True)]
            whole = np.concatenate(parts) if parts else np.empty(0)
            records.append(self._record(text, whole, self.best_tags(whole) if parts else [], **options))
        return records

    def sequences_to_run(self, example: Row) -> Sequence[Example]:
        """An example to predict holds all the windows of its text."""
        known = example["for_decoding"]
        return [example] if isinstance(known, dict) else [window.example for window in known[1]]

    def joined(self, outputs: list[np.ndarray], example: Row) -> object:
        """The graph scores each token, unless a recurrent layer needs the words."""
        pairs, by_word = zip(outputs, self.sequences_to_run(example), strict=True), self.head["body"] != "linear"
        scores = [each[: window["word_count"]] if by_word else each[window["word_positions"]] for each, window in pairs]
        return scores[0] if isinstance(example["for_decoding"], dict) else scores

    def best_tags(self, scores: np.ndarray) -> list[str]:
        tags = self.head["tags"]
        return [tags[i] for i in best_path(scores, self.head["transitions"])]

    def mistakes(self, scored: Scored) -> Shown:
        return _tagged_texts(scored, is_plain=self.head["scheme"] == "plain")

    @cached_property
    def windows(self) -> WordWindows:
        return WordWindows(self.text, self.saved.get("window_overlap"))

    def _reference(self, text: TaggedText, notices: Notices) -> list[str]:
        scheme = self.head["scheme"]
        if not text.words:
            notices.add("Rows without a word are left out", text.origin)
        if scheme != "plain" and text.tags and not all(map(ENTITY_TAG.fullmatch, text.tags)):
            changes = respellings(set(text.tags), self.head["tags"])  # in rows that came from no file
            text.tags = [changes.get(tag, tag) for tag in text.tags]
            check_entity_tags(text)
        tags = in_scheme(text.tags or (), scheme)
        if tags != text.tags and text.text is None:
            notices.add(f"Sentences whose tags break the scheme {scheme} are rewritten, entity by entity", text.origin)
        return tags

    def _joined(self, parts: Pairs) -> tuple[list[str], list[str]]:
        return self.best_tags(_scores_of(parts)), [tag for _, tags in parts for tag in tags]

    @cached_property
    def _joins(self) -> np.ndarray:
        return joins_of(self.head["tags"])

    def _record(self, text: TaggedText, scores: np.ndarray, tags: list[str], word_scores: int = False) -> Row:
        record: Row = {"words": text.words, "tags": tags}
        names, chances = self.head["tags"], cache(lambda: Chances(scores, self.head["transitions"], self.temperature))
        if word_scores:
            record["word_scores"] = chances().of_tags(list(map(names.index, tags))) if tags else []
        if self.head["scheme"] == "plain":
            return record if text.offsets is None else record | {"offsets": list(map(list, text.offsets))}
        entities, found = [], entities_of(tags)
        sureness = chances().of_entities(found, names, self._joins) if found else []
        for (label, start, end), score in zip(found, sureness, strict=True):
            if text.text is None or text.offsets is None:
                covered = " ".join(text.words[start:end])
            else:
                start, end = text.offsets[start][0], text.offsets[end - 1][1]
                covered = text.text[start:end]
            entities.append({"label": label, "start": start, "end": end, "text": covered, "score": score})
        return {"entities": entities} | record


def parsed(rows: Iterable[Row], labelled: bool, notices: Notices) -> Iterator[TaggedText]:
    return (parse_row(row, number, labelled, notices) for number, row in enumerate(rows, start=1))


def _by_text(pairs: Pairs) -> list[Pairs]:
    """The windows of each text. A trial's sample lacks some, and then has fragments."""
    texts: list[Pairs] = []
    next_word = None
    for found, tags in pairs:
        is_part = isinstance(found, _Part)
        if not is_part or found.first_word != next_word:
            texts.append([])
        texts[-1].append((found, tags))
        next_word = found.first_word + len(tags) if is_part else None
    return texts


def _scores_of(parts: Pairs) -> np.ndarray:
    return np.concatenate([part.scores for part, _ in parts])


def _tagged_texts(scored: Scored, is_plain: bool) -> Shown:
    """A few dev texts with their entities, from the rows: examples, which a run's fingerprint covers, hold no words."""
    wrong, right = [], []
    for place, (found, wanted) in enumerate(scored.finished):
        if found != wanted and (is_plain or entities_of(found) != entities_of(wanted)):
            wrong.append(place)
        elif not is_plain and entities_of(wanted):
            right.append(place)
    items: dict[int, Shown | None] = dict.fromkeys([*spread(right, _MOST_RIGHT), *spread(wrong, _MOST_WRONG)])
    for place, text in enumerate(text for text in parsed(scored.rows, False, Notices()) if text.words):  # as scored
        if place in items:
            items[place] = _item(text, *scored.finished[place], is_plain) | {"origin": origin_of(text.origin, place)}
    counts = {"wrong": len(wrong), "total": len(scored.finished)}
    return {"kind": "tags" if is_plain else "entities", "items": [items[place] for place in sorted(items)], **counts}


def _item(text: TaggedText, found: Sequence[str], wanted: Sequence[str], is_plain: bool) -> Shown:
    if is_plain:  # every word has a tag, so only the wrong ones are marked
        places = [place for place, tag in enumerate(wanted) if tag != found[place]]
        predicted, expected = ({Entity(tags[i], i, i + 1) for i in places} for tags in (found, wanted))
    else:
        predicted, expected = set(entities_of(found)), set(entities_of(wanted))
    first = min(entity.start for entity in predicted ^ expected or expected)
    start = max(min(first - _WORDS_BEFORE, len(wanted) - _MOST_WORDS), 0)
    shown = range(start, min(start + _MOST_WORDS, len(wanted)))
    return {
        "expected": _pieces(text, shown, expected, predicted),
        "predicted": None if predicted == expected else _pieces(text, shown, predicted, expected),
    }


def _pieces(text: TaggedText, shown: range, entities: set[Entity], others: set[Entity]) -> list[Shown]:
    """The text in order, each entity a piece with its label and whether the other side has it too."""

    def gap(place: int) -> str:
        has_gap = text.offsets is None or text.offsets[place - 1][1] < text.offsets[place][0]
        return " " if place > shown.start and has_gap else ""

    owners = {place: entity for entity in entities for place in range(entity.start, entity.end)}
    pieces: list[Shown] = [{"text": "… " if shown.start else ""}]
    for place in shown:
        word, entity = clipped(text.words[place], _LONGEST_WORD), owners.get(place)
        if entity is not None and place > max(entity.start, shown.start):
            pieces[-1]["text"] += gap(place) + word
            continue
        if "label" in pieces[-1]:
            pieces.append({"text": ""})
        pieces[-1]["text"] += gap(place) + (word if entity is None else "")
        if entity is not None:
            pieces.append({"text": word, "label": clipped(entity.label, _LONGEST_WORD), "agrees": entity in others})
    return pieces + ([{"text": " …"}] if shown.stop < len(text.words) else [])
