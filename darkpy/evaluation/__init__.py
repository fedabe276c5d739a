"""Scores: average precision, accuracy and the kinds of error."""
