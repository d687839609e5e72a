"""Audit two models for 16-bit inference: a sentiment classifier, and one that overflows in fp16 and gets mended.

python examples/audit_models.py
python examples/audit_models.py --precision bf16
"""

import argparse
import copy
import sys

import torch
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import mpcore
import mpcore.torch as mp

REVIEWS = [
    "A warm, funny film that I would gladly see again.",
    "Two hours of my life that I will never get back.",
    "The cast is fine, but the plot goes nowhere.",
    "Not bad at all.",
    "It tries hard, and now and then it even works.",
    "Clumsy, loud and far too long.",
    "The best thing that this director has made.",
    "I am still not sure what to think of it.",
]


class Dollars(nn.Module):
    """Turns a standardised prediction back into a price, which fp16 cannot hold: its limit is 65504."""

    def forward(self, x: Tensor) -> Tensor:
        return 400_000 + 100_000 * x


def house_prices(device: str) -> tuple[nn.Module, Tensor]:
    """A regression model trained in fp32 on made-up houses, and a batch for it."""
    torch.manual_seed(0)
    houses = torch.randn(256, 8, device=device)
    prices = 400_000 + 50_000 * houses[:, :4].sum(1, keepdim=True).tanh()
    model = nn.Sequential()
    model.add_module("body", nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU()))
    model.add_module("head", nn.Linear(64, 1))
    model.add_module("dollars", Dollars())
    optimizer = torch.optim.Adam(model.to(device).parameters(), lr=1e-2)
    for _ in range(100):
        optimizer.zero_grad()
        nn.functional.l1_loss(model(houses), prices).backward()
        optimizer.step()
    return model.eval(), houses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--model",
        default="distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        help="a text classifier's name on the Hugging Face hub, or its folder",
    )
    parser.add_argument("--precision", default="fp16", choices=["fp16", "bf16"], help="for the classifier")
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"

    try:
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        classifier = AutoModelForSequenceClassification.from_pretrained(args.model, dtype=torch.float32).to(device)
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot load {args.model}: {error}")
    batch = tokenizer(REVIEWS, padding=True, return_tensors="pt").to(device)
    print(f"== {args.model}\n")
    print(mp.audit(classifier, batch, precision=args.precision))

    model, houses = house_prices(device)
    report = mp.audit(model, houses, precision="fp16")
    print(f"\n== A model of house prices\n\n{report}\n")
    policies = {
        "fp32": mpcore.Policy("fp32"),
        "fp16": mpcore.Policy("fp16"),
        "mended": mpcore.Policy("fp16", keep_fp32=report.keep_fp32),
    }
    for name, policy in policies.items():
        print(f"First price, {name}: {mp.cast(copy.deepcopy(model), policy)(houses)[0].item():.0f}")


if __name__ == "__main__":
    try:
        main()
    except mpcore.Error as error:
        sys.exit(str(error))
