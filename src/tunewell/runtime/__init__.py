"""What users call: kernels, their warm path, and the commands' ways to find and tune them."""
