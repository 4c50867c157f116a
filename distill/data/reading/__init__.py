"""Users' data in any container, as a stream of rows."""
