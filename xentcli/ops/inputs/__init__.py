"""Opening the inputs of softmax, loss, compare and fit, and pairing them row by row."""
