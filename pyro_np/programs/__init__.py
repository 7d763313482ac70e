"""A user's Pyro program as a source of tasks: its sites, its simulation and diagnostics of its posteriors."""
