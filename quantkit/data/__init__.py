"""Calibration and evaluation data. `image_folder` is the public part."""

from quantkit.data.folder import image_folder

__all__ = ["image_folder"]
