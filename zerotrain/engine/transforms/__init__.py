"""What is done to the modules of the user's model."""
