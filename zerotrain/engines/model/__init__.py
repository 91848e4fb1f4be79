"""What zerotrain does to the user's model, the same under every engine."""
