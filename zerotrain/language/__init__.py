"""What language models need beside the model."""
