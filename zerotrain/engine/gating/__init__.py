"""Gates: how an engine holds the parameters of a model that it never sees."""
