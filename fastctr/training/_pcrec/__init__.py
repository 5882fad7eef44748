"""PCRec: two peers that train apart and merge."""
