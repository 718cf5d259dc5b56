"""Aligning two profiles, explaining their difference, and gating it."""
