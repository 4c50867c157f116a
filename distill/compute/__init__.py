"""Models on torch: devices, fast matrix products, and one block that serves every family."""
