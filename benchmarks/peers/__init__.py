"""What a user could run in place of xent: `python -m peers PEER JOB PATH...`, from benchmarks/.

`streaming` feeds blocks to one library's kernels. Each `with_*` module has, for NumPy arrays,

    BLOCK_VALUES                      how many values it likes at a time
    COMPILES                          optional: its first call is slow
    DIRECT                            optional: its .npy outputs bypass the page cache
    loss(logits, labels)              the summed loss
    loss_backprop(logits, labels)     that and its gradient
    softmax(logits, axis)             in the dtype of the logits

and a result is good until that thread's next call.
"""
