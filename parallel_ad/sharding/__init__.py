"""`data_parallel`: follows the batch axis through a loss, and does its operations in shards."""
