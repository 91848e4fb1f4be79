"""Passes over data that train nothing: validation and prediction."""
