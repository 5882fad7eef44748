"""The task of the CTR models: a label for each row of a table."""
