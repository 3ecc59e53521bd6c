"""One shard's work: the tiled log-sum-exp, its gradients, and top-k. Nothing here communicates."""
