"""Reads other people's files, within a limit and within their folder."""
