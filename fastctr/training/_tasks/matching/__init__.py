"""The task of the matching models: who chose what."""
