"""`moefuse bench`: one layer against stock PyTorch and the floor of its device."""
