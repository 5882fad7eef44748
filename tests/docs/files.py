"""The files that the manual's examples read, made up and small."""

from pathlib import Path

import numpy as np
import pandas as pd


def clicks(rows, seed):
    """Site a gets most of the clicks."""
    random = np.random.default_rng(seed)
    site = random.choice(list("abcd"), rows)
    click = random.random(rows) < np.where(site == "a", 0.9, 0.15)
    return pd.DataFrame(
        {
            "at": pd.Timestamp("2025-03-03") + pd.to_timedelta(seed + random.random(rows), "D").round("s"),
            "user": [f"u{n}" for n in random.integers(8, size=rows)],
            "item": random.choice(list("abc"), rows),
            "site": site,
            "device": random.choice(list("xyz"), rows),
            "cost": random.integers(1, 4, rows),
            "click": click.astype(int),
            "buy": (click & (random.random(rows) < 0.5)).astype(int),
        }
    )


def ratings(rows, seed):
    random = np.random.default_rng(seed)
    users, items = random.integers(180, 200, rows), random.integers(150, size=rows)
    return pd.DataFrame({"user_id": users, "item_id": items, "timestamp": seed * rows + np.arange(rows)})


def write_files(columns):
    """Into the current folder. The click logs get only `columns`."""
    clicks(200, 0)[columns].to_csv("clicks.csv", index=False)
    later = clicks(200, 1)[columns]
    later.to_csv("later.csv", index=False)
    later.to_parquet("later.parquet")
    later.drop(columns=["click", "buy"], errors="ignore").to_csv("new.csv", index=False)
    ratings(300, 0).to_csv("ratings.csv", index=False)
    ratings(40, 10).to_csv("next_week.csv", index=False)
    ratings(5, 0).drop(columns="timestamp").to_csv("pairs.csv", index=False)


def write_samples(paths):
    """The accuracy benchmark's files, by their labels. One with no label has no header."""
    for path, label in paths.items():
        file = Path("FOLDER", path)
        file.parent.mkdir(parents=True, exist_ok=True)
        rows = clicks(200, 0)[["click", "cost"]].rename(columns={"click": label or "click"})
        rows.to_csv(file, index=False, header=label is not None)
