"""moefuse inside other libraries. Each is imported only on use, and uses only the public API."""
