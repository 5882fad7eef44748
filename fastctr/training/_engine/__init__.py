"""The loop, and what it asks of a task. It knows no family of models."""
