"""Every message between the engine and a worker, and how it crosses a socket."""
