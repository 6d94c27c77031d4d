import families
import pytest
import tiny
import torch

from finetune.model.fast import grouped_attention
from finetune.model.fast.cheap_layers import dropout


@pytest.mark.parametrize("rate", [0.0, 0.1, 0.5, 1.0])
def test_dropout_drops_its_share_independently_and_keeps_the_mean(rate):
    torch.manual_seed(0)
    values = torch.ones(100_001, 4, requires_grad=True)
    result = dropout(values, rate)
    dropped = (result == 0).float()
    assert dropped.mean(0).tolist() == pytest.approx([rate] * 4, abs=0.006)
    assert float((dropped[:, 0] * dropped[:, 1]).mean()) == pytest.approx(rate**2, abs=0.006)
    assert result[result != 0].detach().unique().tolist() == pytest.approx(
        [1 / (1 - rate)] if rate < 1 else [], rel=1e-4
    )
    assert torch.equal(torch.autograd.grad(result.sum(), values)[0], result)


@pytest.mark.parametrize("family", ["bert", "gpt2", "modernbert"])
def test_attention_with_a_vanishing_dropout_rate_equals_the_plain_forward(family):
    upstream = tiny.upstream(family, dropout=1e-9, **({"local_attention": 8} if family == "modernbert" else {}))
    examples = upstream.encode(tiny.rows(6, longest=30))
    plain = upstream.transformer.eval()
    expected = torch.cat([plain(torch.tensor([each["input_ids"]]))[0][0] for each in examples])
    found = upstream.train()(upstream.collate(examples))["token_embeddings"][0]
    assert upstream.choose_path() == "packed"
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("family", ["bert", "gpt2", "modernbert", "mpnet", "deberta-v2"])
def test_attention_a_few_sequences_at_a_time_has_the_masks_and_gradients_of_all_at_once(family, monkeypatch):
    upstream = tiny.upstream(family, dropout=0.3, **families.PACKED[family]).train()
    features, found = upstream.collate(upstream.encode(tiny.rows(7, longest=30))), []
    upstream.choose_path()
    for scores_at_once in (1 << 20, 2000):
        monkeypatch.setattr(grouped_attention, "_CPU_SCORES_AT_ONCE", scores_at_once)
        torch.manual_seed(0)
        states = upstream(features)["token_embeddings"]
        found.append((states, torch.autograd.grad(states[..., 0].sum(), [*upstream.parameters()], allow_unused=True)))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)
