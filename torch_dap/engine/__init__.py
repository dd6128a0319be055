"""The dispatch mode, origins, watches, scopes and steps. Knows nothing of DAP. Start at `core`."""
