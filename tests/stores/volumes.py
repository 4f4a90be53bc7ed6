"""OME-Zarr images as ngff-zarr writes them, and as it and ome-zarr-models read them."""

import ngff_zarr
import zarr
from ome_zarr_models import v04, v05

SCALE = {"t": 2.0, "c": 1.0, "z": 3.0, "y": 0.5, "x": 0.25}
OFFSET = {"t": 0.0, "c": 0.0, "z": -6.0, "y": 10.0, "x": 20.5}
MODELS = {"0.4": v04, "0.5": v05}


def write_image(name, array, axes="czyx", version="0.5", chunks=4):
    """With a second level at half the resolution in x."""
    levels = [
        ngff_zarr.to_multiscales(
            ngff_zarr.to_ngff_image(
                array[..., ::step],
                dims=list(axes),
                scale={axis: SCALE[axis] * (step if axis == "x" else 1) for axis in axes},
                translation={axis: OFFSET[axis] for axis in axes},
                axes_units={axis: "micrometer" for axis in axes if axis in "zyx"},
            ),
            scale_factors=[],
            chunks=chunks,
        )
        for step in (1, 2)
    ]
    image, coarse = levels
    coarse.metadata.datasets[0].path = "scale1/image"
    image.images += coarse.images
    image.metadata.datasets += coarse.metadata.datasets
    ngff_zarr.to_ngff_zarr(name, image, version=version)
    return name


def read_image(name, axes, version, is_label=False):
    """The values of a valid image of one level, which has those axes where `write_image` puts them."""
    models = MODELS[version]
    (models.ImageLabel if is_label else models.Image).from_zarr(zarr.open_group(name, mode="r"))
    (image,) = ngff_zarr.from_ngff_zarr(name).images
    assert list(image.dims) == list(axes)
    for axis in set(axes) - {"c"}:
        assert (image.scale[axis], image.translation[axis]) == (SCALE[axis], OFFSET[axis])
    assert image.axes_units["x"] == "micrometer"
    return image.data.compute(scheduler="synchronous")
