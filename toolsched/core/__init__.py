"""Calls, hints, plans and admission. Nothing here does I/O or knows of Prefect."""
