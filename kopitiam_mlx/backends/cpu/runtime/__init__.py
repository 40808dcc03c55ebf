"""What runs kernels: programs, their threads and their memory."""
