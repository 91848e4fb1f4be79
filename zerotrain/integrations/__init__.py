"""Models, data and configs that were written for other frameworks."""
