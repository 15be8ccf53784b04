"""These packages run moefuse inside other libraries. Each is imported only on use."""
