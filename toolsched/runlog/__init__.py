"""The durable copy of each call: shapers, the persistence lane, the log, replay and resume."""
