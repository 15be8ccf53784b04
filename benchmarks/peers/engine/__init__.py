"""This benchmark times a whole vLLM engine with and without moefuse's plug-in. Run it as `python -m peers.engine`."""
