"""Accuracy on real data, through `fastctr.training.train`. docs/accuracy.md has the method."""
