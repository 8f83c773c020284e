"""What operations build their kernels from. They share code in no other way."""
