"""Links, the ibverbs transport and collectives."""
