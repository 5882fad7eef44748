"""What the generic tests share. They know an op by its row in `fastctr.bench._table` and its edge shapes."""
