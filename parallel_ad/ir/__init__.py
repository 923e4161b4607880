"""Programs as Graphs of Operations: record, replay, simplify, print."""
