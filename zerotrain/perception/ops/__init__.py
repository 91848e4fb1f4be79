"""Geometry and sparse operators that need no compiled package."""
