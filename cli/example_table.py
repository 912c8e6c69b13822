"""Generates the table of the `messy` example, which is as untidy as real tables are."""

import csv
import datetime
import random
from pathlib import Path

_HEADER = ["customer", "joined", "plan", "monthly fee", "discount", "calls", "town", "comment", "left"]
_BASE_FEES = {"Basic": 10, "Plus": 25, "Premium": 45}


def _customer_row(number: int, rng: random.Random) -> list[str]:
    days = rng.randrange(1200)
    plan = rng.choice(list(_BASE_FEES))
    fee = rng.uniform(0, 15) + _BASE_FEES[plan]
    calls = int(rng.expovariate(0.5))
    discount = rng.choice([0, 0, 5, 15, 30]) if rng.random() < 0.85 else None
    risk = days / 400 + (calls > 3) * 2.5 + (plan == "Basic") - (discount or 0) / 15 + rng.gauss(-2.8, 0.9)
    plan_cell = plan.lower() if rng.random() < 0.03 else plan
    calls_cell = "unknown" if rng.random() < 0.02 else str(calls)
    town = int(rng.paretovariate(0.7)) % 90
    comment = f"asked about invoice {rng.randrange(10**5)}"
    left = "Yes" if risk > 0 else "No"
    return [
        f"C-{7000 + number}",
        f"{datetime.date(2021, 1, 1) + datetime.timedelta(days):%d/%m/%Y}",
        plan_cell,
        f"${fee:.2f}",
        "" if discount is None else f"{discount}%",
        calls_cell,
        f"Town {town}",
        comment if rng.random() < 0.4 else "",
        "" if rng.random() < 0.01 else left,
    ]


def write_customers(path: Path) -> None:
    """Writes a CSV file of 1,500 made-up customers, which is the same every time."""
    rng = random.Random(0)
    rows = [_customer_row(number, rng) for number in range(1500)]
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([_HEADER, *rows])
