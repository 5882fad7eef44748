"""The CTR entries."""

from .entry import Entry

ENTRIES = (
    Entry(
        "coupon/DeepFM",
        {"data": "coupon/coupon.csv.gz"},
        {"model": "DeepFM", "label": "Y"},
        targets={"auc": 0.81},
    ),
)
