"""Adam with both moments in 8 bits. `portable` defines the code and the update, and the kernels follow it."""
