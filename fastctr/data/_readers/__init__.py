"""A file for each format. Each reader gives a `Part`: names, and Arrow tables of text."""
