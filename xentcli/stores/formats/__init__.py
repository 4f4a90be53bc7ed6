"""One module for each way of storing tensors."""
