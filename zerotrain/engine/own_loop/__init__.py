"""What lets a plain loop stay as it is: its calls of the model, its loader and its optimizer."""
