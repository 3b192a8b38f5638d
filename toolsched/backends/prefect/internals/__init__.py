"""All that rests on Prefect's undocumented behaviour. The contract tests pin it.

This file imports nothing, since `host_logging` has to run before Prefect is imported.
"""
