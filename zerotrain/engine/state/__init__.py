"""A model's training state by name: reading it, saving it, loading it and handing it back."""
