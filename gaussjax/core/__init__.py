"""Reading input, compiling a call, batch axes and sharding. Nothing here is about matrices."""
