"""The packed and padded paths against each transformers model's own plain forward."""

import copy
import logging
import random

import pytest
import tiny
import torch
import transformers
from families import PACKED, PADDED
from torch.testing import assert_close

import finetune
import heads
from finetune.model.upstream import paths_of
from heads.layout import padded_view

LENGTHS = [3, 60, 1, 5, 57, 4, 4, 24, 2]


def token_rows(lengths=LENGTHS, seed=0):
    draw = random.Random(seed)
    return [{"input_ids": draw.choices(range(5, len(tiny.VOCABULARY)), k=length)} for length in lengths]


def with_reference(family, **options):
    """An upstream, and an untouched copy of its transformer."""
    model = tiny.transformer(family, **(PACKED | PADDED).get(family, {}), **options).eval()
    return finetune.Upstream(model, tiny.tokenizer()), copy.deepcopy(model)


def plain_states(model, rows):
    encoder = model.get_encoder() if model.config.is_encoder_decoder else model
    return [encoder(**{name: torch.tensor([row[name]]) for name in row}).last_hidden_state[0] for row in rows]


def our_states(upstream, rows):
    features = padded_view(upstream(upstream.collate(rows)))
    return [
        states[mask.bool()]
        for states, mask in zip(features["token_embeddings"], features["attention_mask"], strict=True)
    ]


def gradients(model, states):
    states = torch.cat(states)
    (states * torch.randn(states.shape, generator=torch.Generator().manual_seed(1))).mean().backward()
    return {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


def record_input_shapes(upstream):
    shapes = []
    embeddings = paths_of(upstream).body.get_input_embeddings()
    embeddings.register_forward_hook(lambda module, inputs, output: shapes.append(tuple(inputs[0].shape)))
    return shapes


@pytest.mark.parametrize(
    ("family", "may_pack", "path"),
    [(family, True, "packed") for family in PACKED]
    + [(family, False, "padded") for family in PACKED]
    + [(family, True, "padded") for family in PADDED],
)
def test_a_batch_equals_its_examples_alone_in_outputs_and_gradients(family, may_pack, path):
    upstream, reference = with_reference(family)
    rows = token_rows()
    assert upstream.choose_path(may_pack) == path
    groups = upstream.collate(rows)["layout"].groups
    assert len(groups) > 1
    assert any(group.is_ragged for group in groups)
    shapes = record_input_shapes(upstream)

    found, expected = our_states(upstream, rows), plain_states(reference, rows)

    assert shapes == ([(1, sum(LENGTHS))] if path == "packed" else [tuple(group.mask.shape) for group in groups])
    assert_close(found, expected, atol=2e-5, rtol=1e-4)
    assert_close(gradients(upstream.transformer, found), gradients(reference, expected), atol=2e-6, rtol=1e-3)


@pytest.mark.parametrize("family", ["mistral", "modernbert"])
def test_the_short_windows_of_these_tests_matter(family):
    narrow, wide = with_reference(family)[1], tiny.transformer(family).eval()
    rows = token_rows([30])
    assert not torch.allclose(plain_states(narrow, rows)[0], plain_states(wide, rows)[0], atol=1e-3)


@pytest.mark.parametrize("family", ["bert", "roberta", "llama", "modernbert", "mpnet"])
def test_changing_one_example_leaves_its_neighbours_alone(family):
    upstream, _ = with_reference(family)
    rows = token_rows([6, 7, 5])
    before = our_states(upstream, rows)
    after = our_states(upstream, [rows[0], *token_rows([7], seed=1), rows[2]])
    assert torch.equal(before[0], after[0])
    assert torch.equal(before[2], after[2])
    assert not torch.allclose(before[1], after[1], atol=1e-2)


@pytest.mark.parametrize("may_pack", [True, False])
def test_pairs_keep_their_token_types(may_pack):
    tokenizer = tiny.tokenizer(model_input_names=["input_ids", "token_type_ids", "attention_mask"])
    model = tiny.transformer().eval()
    reference, upstream = copy.deepcopy(model), finetune.Upstream(model, tokenizer)
    upstream.choose_path(may_pack)
    pairs = [("cat dog", "red"), ("one", "the blue fox is not so green")]
    encoded = [dict(tokenizer(*pair)) for pair in pairs]
    assert all(1 in row["token_type_ids"] for row in encoded)
    examples = upstream.encode([{"text": first, "text_pair": second} for first, second in pairs])
    assert_close(our_states(upstream, examples), plain_states(reference, encoded))


@pytest.mark.parametrize("family", ["bert", "roberta", "gpt2", "mpnet"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_batches_and_rows_that_come_padded_equal_their_examples_alone(family, side):
    upstream, reference = with_reference(family)
    rows = token_rows([3, 9, 5])
    batch = dict(tiny.tokenizer(padding_side=side).pad(rows, return_tensors="pt"))
    expected = plain_states(reference, rows)

    states = upstream(batch)["token_embeddings"]
    assert_close(states[batch["attention_mask"].bool()], torch.cat(expected))
    assert_close(our_states(upstream, [{name: batch[name][i] for name in batch} for i in range(3)]), expected)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("may_pack", [True, False])
def test_a_tokenizer_without_a_pad_token_needs_no_set_up_and_real_end_tokens_count(side, may_pack):
    tokenizer, model = tiny.tokenizer(decoder=True, padding_side=side), tiny.transformer("gpt2").eval()
    reference, upstream = copy.deepcopy(model), finetune.Upstream(model, tokenizer)
    upstream.choose_path(may_pack)
    texts = ["cat [SEP]", "the red fox [SEP] is one [SEP]"]
    found = our_states(upstream, upstream.encode([{"text": text} for text in texts]))
    assert_close(found, plain_states(reference, [{"input_ids": tokenizer(text).input_ids} for text in texts]))
    assert tokenizer.pad_token is None


def mix_neighbouring_tokens(module, inputs, output):
    return output + output.roll(1, 1)


def refuse_long_rows(module, inputs, output):
    if output.shape[1] > 30:
        raise RuntimeError("too long\nand a second line")


@pytest.mark.parametrize(("hook", "reason"), [(mix_neighbouring_tokens, "differ"), (refuse_long_rows, "too long")])
def test_a_model_that_fails_the_start_up_check_falls_back_with_one_line(hook, reason, caplog):
    model = tiny.transformer().eval()
    model.embeddings.register_forward_hook(hook)
    reference, upstream = copy.deepcopy(model), finetune.Upstream(model)
    rows = token_rows([20, 20])
    with caplog.at_level(logging.INFO, "finetune"):
        found = our_states(upstream, rows)
        assert upstream.choose_path() == "padded"
    (line,) = caplog.messages
    assert reason in line
    assert "\n" not in line
    assert model.config._attn_implementation == reference.config._attn_implementation
    assert_close(found, plain_states(reference, rows))


def test_the_start_up_check_passes_with_dropout_and_moves_neither_mode_nor_random_state():
    upstream = tiny.upstream(dropout=0.3).train()
    upstream.transformer.embeddings.eval()
    modes, state = [module.training for module in upstream.modules()], torch.get_rng_state()
    assert upstream.choose_path() == "packed"
    assert [module.training for module in upstream.modules()] == modes
    assert torch.equal(torch.get_rng_state(), state)


def test_packed_attention_drops_out_in_training():
    upstream = tiny.upstream(attention_probs_dropout_prob=0.5).train()
    rows = token_rows([9, 4])
    assert not torch.allclose(our_states(upstream, rows)[0], our_states(upstream, rows)[0], atol=1e-3)


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize("family", ["bert", "llama"])
def test_gradient_checkpointing_gives_the_same_gradients(family):
    upstream, reference = with_reference(family)
    upstream.train().transformer.gradient_checkpointing_enable()
    rows = token_rows([9, 4, 30])
    assert upstream.choose_path() == "packed"
    found = gradients(upstream.transformer, our_states(upstream, rows))
    assert_close(found, gradients(reference, plain_states(reference, rows)), atol=2e-6, rtol=1e-3)


@pytest.mark.parametrize("family", ["bert", "gpt2", "mistral", "modernbert"])
def test_the_users_instance_still_works_when_called_directly(family):
    upstream, reference = with_reference(family)
    our_states(upstream, token_rows())
    batch = tiny.tokenizer().pad(token_rows([3, 20]), return_tensors="pt")
    assert_close(upstream.transformer(**batch).last_hidden_state, reference(**batch).last_hidden_state)


@pytest.mark.parametrize("family", ["bert", "gpt2", "llama"])
def test_an_instance_with_eager_attention_still_returns_its_attention_weights(family):
    model = tiny.transformer(family).eval()
    model.set_attn_implementation("eager")
    reference, upstream = copy.deepcopy(model), finetune.Upstream(model)
    our_states(upstream, token_rows())
    assert upstream.choose_path() == "packed"
    ids = torch.tensor([[5, 6, 7]])
    expected = reference(ids, output_attentions=True).attentions
    assert len(expected) == 2
    assert_close(model(ids, output_attentions=True).attentions, expected)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_language_model_still_generates_after_its_body_ran_packed(family):
    model = tiny.transformer(family, transformers.AutoModelForCausalLM).eval()
    prompts = tiny.tokenizer(padding_side="left").pad(token_rows([2, 6]), return_tensors="pt")
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False, "pad_token_id": 1}
    expected = model.generate(**prompts, **options)
    upstream = finetune.Upstream(model.base_model)
    our_states(upstream, token_rows())
    assert upstream.choose_path() == "packed"
    assert torch.equal(model.generate(**prompts, **options), expected)


@pytest.mark.parametrize(("family", "limit"), [("bert", 66), ("roberta", 64), ("mpnet", 64), ("gpt2", 66)])
def test_the_longest_input_defaults_to_what_the_model_takes(family, limit):
    upstream = tiny.upstream(family)
    (example,) = upstream.encode([{"text": "cat " * 100}])
    assert upstream.max_length == len(our_states(upstream, [example])[0]) == limit
    with pytest.raises(finetune.FinetuneError, match=f"to {limit} tokens"):
        finetune.Upstream(upstream.transformer, upstream.tokenizer, max_length=limit + 1)


@pytest.mark.parametrize(
    ("family", "options"),
    [(family, {}) for family in ("bert", "mpnet", "deberta-v2", "t5", "gpt2", "llama", "bloom", "mamba")]
    + [("opt", {"word_embed_proj_dim": 8, "ffn_dim": 32})],
)
def test_the_upstream_knows_its_width_and_whether_tokens_see_later_ones(family, options):
    upstream, reference = with_reference(family, **options)
    first, second = plain_states(reference, [{"input_ids": [5, 6, 7]}, {"input_ids": [5, 6, 8]}])
    assert upstream.hidden_size == first.shape[1]
    assert upstream.is_causal == torch.equal(first[0], second[0])


def test_a_tokenizers_lower_limit_holds():
    assert finetune.Upstream(tiny.transformer(), tiny.tokenizer(model_max_length=20)).max_length == 20


@pytest.mark.parametrize("container", [list, torch.utils.data.StackDataset], ids=["list", "data set"])
def test_truncated_texts_are_counted_once(container, tmp_path, capsys):
    texts = ["cat " * words for words in (1, 6, 7, 30, 2)]  # six words and two special tokens just fit
    rows = [{"text": text, "label": "animal"} for text in texts]
    data = rows if container is list else container(text=texts, label=["animal"] * 5)
    upstream = finetune.Upstream(tiny.transformer(), tiny.tokenizer(), max_length=8)
    model = finetune.Model(upstream, heads.ClassificationHead(tiny.HIDDEN, tiny.LABELS))
    finetune.Trainer(model, data, rows[:3], output=tmp_path, epochs=2, batch_size=2).fit()
    printed = capsys.readouterr().err
    assert printed.count("2 of 5 training texts") == 1
    assert printed.count("1 of 3 evaluation texts") == 1
    assert upstream.encode(rows)[3]["input_ids"] == [0, *[tiny.VOCABULARY.index("cat")] * 6, 2]


def test_mpnet_keeps_its_bias_under_dropout_and_runs_padded_for_a_hook():
    upstream, reference = with_reference("mpnet", attention_probs_dropout_prob=1e-12)  # which drops nothing
    found, expected = our_states(upstream.train(), token_rows()), plain_states(reference, token_rows())
    assert_close(found, expected, atol=2e-5, rtol=1e-4)
    assert_close(gradients(upstream.transformer, found), gradients(reference, expected), atol=2e-6, rtol=1e-3)
    reference.encoder.register_forward_hook(lambda *_: None)
    assert finetune.Upstream(reference, tiny.tokenizer()).choose_path() == "padded"
