"""Steps as a graph of what waits for what, so that a change can be replayed rather than supposed. See docs/findings.md.

1. rank_graph.py turns some steps of one rank into nodes and edges, in a worker. lanes.py says what waits for what.
2. job.py joins the ranks' graphs at their collectives and messages, which partners.py pairs.
3. graph.py works out how much earlier each node would end after a change.
4. critical_path.py follows the waits back from the end, and stragglers.py asks who is slow.
"""
