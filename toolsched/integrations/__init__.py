"""Ways in from other libraries: a Prefect user's own flows, and three agent frameworks.

A framework's module needs the extra of the same name. The other modules here serve all three.
"""
