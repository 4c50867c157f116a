"""Files, units, progress and the machine are handled here, for every other layer."""
