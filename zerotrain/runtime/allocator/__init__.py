"""How a process gets host memory, and how much it holds."""
