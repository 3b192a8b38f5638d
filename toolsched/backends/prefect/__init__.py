"""Everything that touches Prefect: its server, flow runs, tasks, limits and artifacts."""

from toolsched.backends.prefect.internals.host_logging import import_prefect

import_prefect()
