"""`moefuse bench` times one layer against stock PyTorch and the roofline of its device."""
