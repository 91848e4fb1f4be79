"""Where the pieces of each parameter lie, and what keeps them true to the model."""
