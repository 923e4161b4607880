"""What threads share: sparse tables, snapshots, generators, and effects on them."""
