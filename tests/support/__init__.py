"""What the generic tests share. They know an op by its row in `fastctr._catalog`."""
