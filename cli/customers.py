"""Makes up the tutorial's table, with the untidiness that real ones have."""

import csv
import datetime
import random
from pathlib import Path


def write_customers(path: Path) -> None:
    chance = random.Random(0)
    rows = [["customer", "joined", "plan", "monthly fee", "discount", "calls", "town", "comment", "left"]]
    for number in range(1500):
        days, plan = chance.randrange(1200), chance.choice(["Basic", "Plus", "Premium"])
        fee, calls = (
            chance.uniform(0, 15) + {"Basic": 10, "Plus": 25, "Premium": 45}[plan],
            int(chance.expovariate(0.5)),
        )
        discount = chance.choice([0, 0, 5, 15, 30]) if chance.random() < 0.85 else None
        risk = days / 400 + (calls > 3) * 2.5 + (plan == "Basic") - (discount or 0) / 15 + chance.gauss(-2.8, 0.9)
        rows.append([
            f"C-{7000 + number}",
            f"{datetime.date(2021, 1, 1) + datetime.timedelta(days):%d/%m/%Y}",
            plan.lower() if chance.random() < 0.03 else plan,
            f"${fee:.2f}",
            "" if discount is None else f"{discount}%",
            "unknown" if chance.random() < 0.02 else str(calls),
            f"Town {int(chance.paretovariate(0.7)) % 90}",
            f"asked about invoice {chance.randrange(10**5)}" * (chance.random() < 0.4),
            "" if chance.random() < 0.01 else "Yes" if risk > 0 else "No",
        ])  # fmt: skip
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
