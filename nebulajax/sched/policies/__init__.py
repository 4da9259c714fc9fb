"""How a worker's next batch is chosen: as in the paper, by resident KV, or in fixed cohorts."""
