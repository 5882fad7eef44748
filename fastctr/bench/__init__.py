"""`fastctr bench`: times the ops beside plain PyTorch. Nothing in this package is public."""
