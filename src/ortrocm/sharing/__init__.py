"""Between processes: choosing a GPU, claims, and the ledger."""
