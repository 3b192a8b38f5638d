"""Large results: the policy, the store, the preview, and the ways to read a spill."""
