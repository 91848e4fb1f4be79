"""What is read off the user's model, whichever engine runs it."""
