import tiny
import transformers


def pairs(count, seed=0):
    """Colours are chosen, and numbers rejected."""
    return [
        {"prompt": row["text"], "chosen": f"very {tiny.WORDS['colour'][n % 5]}", "rejected": "not so two"[n % 2 * 4 :]}
        for n, row in enumerate(tiny.rows(count, seed))
    ]


def write(folder):
    model = tiny.save_pretrained(folder / "model", "gpt2", kind=transformers.AutoModelForCausalLM)
    train = tiny.write_csv(folder / "train.csv", pairs(16))
    return {"model": str(model), "train": str(train), "task": "preference", "max_new_tokens": 6}
