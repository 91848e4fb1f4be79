"""Readers of public data sets, as downloaded."""
