"""The model folder: its files, their checksums and their formats."""
