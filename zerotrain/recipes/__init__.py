"""Whole models with their data pipelines. They use only what any user could."""
