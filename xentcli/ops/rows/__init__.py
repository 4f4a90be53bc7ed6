"""What the pass over the rows is made of: pieces, their outputs, and their cutting into blocks and bands."""
