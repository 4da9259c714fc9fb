"""C++ kernels for the CPU, called through `jax.ffi`."""
