"""`simulate project`: a capture's step on another chip."""
