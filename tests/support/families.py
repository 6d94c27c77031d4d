"""Tiny architectures, by the way in which they run."""

PACKED = {
    "bert": {},
    "roberta": {},
    "xlm-roberta": {},
    "distilbert": {},
    "electra": {},
    "mpnet": {},
    "deberta-v2": {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]},
    "gpt2": {},
    "llama": {},
    "qwen3": {},
    "mistral": {"sliding_window": 4},
    "modernbert": {"local_attention": 8, "global_attn_every_n_layers": 2},
}
PADDED = {
    "roformer": {},
    "t5": {"initializer_factor": 1.0},
}
