# A teacher's soft targets for distillation: the three likeliest classes of each row, stored small.
#
#     OUT_DIR="$PWD/out" xent run configs/distil.yaml

steps:
  - command: softmax
    logits: ../sample_data/logits.zarr
    temperature: 2
    top-k: 3
    dtype: float16
    compression: zstd
    # Two arrays of one Zarr group, which is created on the way.
    output: ${OUT_DIR}/teacher.zarr/probabilities
    indices: ${OUT_DIR}/teacher.zarr/classes
