"""What softmax, loss and compare share: they all work on rows of logits."""
