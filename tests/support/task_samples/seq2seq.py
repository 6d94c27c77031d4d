import tiny
import transformers


def write(folder):
    model = tiny.save_pretrained(
        folder / "model", "t5", kind=transformers.AutoModelForSeq2SeqLM, decoder_start_token_id=1, num_decoder_layers=2
    )
    rows = [{"source": row["text"], "target": " ".join(row["text"].split()[::-2])} for row in tiny.rows(16)]
    train = tiny.write_csv(folder / "train.csv", rows)
    return {"model": str(model), "train": str(train), "task": "seq2seq", "max_new_tokens": 6}
