"""One sequence of events for each call, and all that listens to it: hooks, streams and traces."""
