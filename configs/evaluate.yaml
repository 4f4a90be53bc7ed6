# A nightly check of a classifier: its worst rows, its predictions, and exit status 3 if it got worse.
#
#     OUT_DIR="$PWD/out" xent run configs/evaluate.yaml

defaults:
  logits: ../sample_data/logits.npy
  strict: true  # a warning, such as a row of NaN, fails the run

steps:
  - name: score
    command: loss
    labels: ../sample_data/labels.npy
    output: ${OUT_DIR}/row_loss.npy
    worst: 5
    fail-if: ["loss_mean>0.3", "accuracy<0.95"]

  - name: predict
    command: softmax
    indices: ${OUT_DIR}/predicted.npy
