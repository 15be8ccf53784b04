"""These benchmarks compare moefuse with other libraries on a GPU. README.md has the commands and the method."""
