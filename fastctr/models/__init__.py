"""Ready-made models, assembled from `fastctr.nn`."""
