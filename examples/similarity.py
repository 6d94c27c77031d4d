"""Tune embeddings on questions and their answers, with the batch's other answers as negatives."""

import argparse

import finetune
from heads import SimilarityHead

PAIRS = [
    ("Where is my parcel?", "Follow the delivery with the tracking link in your email."),
    ("Can I get my money back?", "Returns within thirty days are refunded in full."),
    ("I forgot my password.", "Choose the reset link on the sign-in page."),
    ("Do you ship abroad?", "We deliver to most countries in Europe and Asia."),
    ("My card was declined.", "Ask your bank, or try another way to pay."),
    ("How do I close my account?", "You can delete your profile under Settings."),
    ("The box arrived crushed.", "Send a photo of the damage and we will replace the item."),
    ("Is there a student price?", "Enrolled students get a tenth off."),
    ("When are you open?", "The help desk answers from nine to five on weekdays."),
    ("I need a receipt.", "Invoices can be downloaded from the order page."),
    ("Which size should I take?", "The chart beside each product lists its measurements."),
    ("Stop sending me adverts.", "Unsubscribe at the foot of any newsletter."),
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
parser.add_argument("--output", default="runs/similarity")
parser.add_argument("--epochs", type=int, default=3)
args = parser.parse_args()

rows = [{"texts": list(pair)} for pair in PAIRS]  # a third text would be a hard negative
upstream = finetune.Upstream(args.model)
model = finetune.Model(upstream, SimilarityHead(upstream.hidden_size, loss="contrastive"))
print(finetune.Trainer(model, rows[4:], rows[:4], output=args.output, epochs=args.epochs).fit().scores)

single, pair = finetune.load(args.output).predict(["Has my order left?", ("Has my order left?", PAIRS[0][1])])
print(len(single["embedding"]), "dimensions;", pair)
