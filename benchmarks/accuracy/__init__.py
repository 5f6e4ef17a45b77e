"""Error against model calls and against time, on real games."""
