"""Pairing communication calls across ranks, and naming the rank at fault."""
