"""The passes of softmax, loss and compare: the main one over the rows, and those that come before it."""
