"""The CUDA build of torch on a machine with no GPU. runtime.c says what is simulated."""
