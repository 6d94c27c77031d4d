"""Tune a reranker on graded answers, and put new candidates in order."""

import argparse

import finetune

GRADED = {
    "Where is my parcel?": {"Use the tracking link.": 2, "Delivery takes three days.": 1, "We take cards.": 0},
    "Can I get my money back?": {"Returns are refunded in full.": 2, "We ship abroad.": 0},
    "I forgot my password.": {"Choose the reset link.": 2, "Passwords need ten letters.": 1, "We open at nine.": 0},
    "My card was declined.": {"Try another way to pay.": 2, "Gift cards come by post.": 0, "Sizes run small.": 0},
    "The box arrived crushed.": {"We replace damaged items.": 2, "Boxes can be recycled.": 0},
    "I need a receipt.": {"Download it from the order page.": 2, "Invoices show the tax.": 1, "Students save.": 0},
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="cross-encoder/ms-marco-MiniLM-L6-v2")
parser.add_argument("--output", default="runs/ranking")
parser.add_argument("--epochs", type=int, default=3)
args = parser.parse_args()

rows = [{"query": query, "candidates": list(each), "labels": list(each.values())} for query, each in GRADED.items()]
finetune.set_seed(0)
model = finetune.ranking_model(args.model, loss="pairwise")  # keeps a reranker's trained head
print(finetune.Trainer(model, rows[2:], rows[:2], output=args.output, epochs=args.epochs).fit().scores)
print(finetune.load(args.output).rank("Has my order left?", ["We take cards.", "Use the tracking link."]))
