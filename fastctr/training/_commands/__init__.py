"""The public functions: a file a command."""
