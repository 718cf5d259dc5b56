"""Device memory: each rank's peak, who holds it and what for."""
