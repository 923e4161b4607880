"""The backward pass: walking the graph, adding up gradients, and committing them."""
