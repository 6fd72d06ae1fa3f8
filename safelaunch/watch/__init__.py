"""Measures memory: a node's from outside the job, and a worker's own. Nothing here decides."""
