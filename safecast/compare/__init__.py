"""Finds the first difference that matters between two recordings, and says which side is right."""
