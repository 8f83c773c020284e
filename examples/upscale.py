"""Enlarge a picture four times, as one depthwise transposed convolution with a Lanczos window."""

import argparse
import io
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

import dparrays as dpa

SCALE, LOBES = 4, 3


def lanczos_window():
    distance = (np.arange(2 * LOBES * SCALE) + 0.5) / SCALE - LOBES
    taps = (np.sinc(distance) * np.sinc(distance / LOBES)).reshape(-1, SCALE)
    taps = (taps / taps.sum(0)).ravel()  # each output's weights add up to one
    return np.outer(taps, taps).astype(np.float32)


def enlarge(pixels):
    """(height, width, channels) values from 0 to 1."""
    channels, window = pixels.shape[2], lanczos_window()
    bordered = np.pad(pixels, ((LOBES, LOBES), (LOBES, LOBES), (0, 0)), mode="edge")
    return dpa.conv_transpose(
        bordered[None],
        np.broadcast_to(window, (channels, 1, *window.shape)),
        stride=SCALE,
        padding=(len(window) - SCALE) // 2 + LOBES * SCALE,
        groups=channels,
        activation=("clamp", 0, 1),
        layout="nhwc",
    )[0]


def upscale(picture):
    if picture.mode.startswith("I"):  # 16-bit grey
        dtype = np.uint16
    else:
        dtype, grey = np.uint8, picture.mode in ("1", "L", "LA", "F")
        picture = picture.convert(("L" if grey else "RGB") + "A" * picture.has_transparency_data)
    white, has_alpha = np.iinfo(dtype).max, picture.mode.endswith("A")
    pixels = np.atleast_3d(np.asarray(picture, np.float32) / white)
    if has_alpha:  # or the colour of transparent pixels would bleed into their neighbours
        pixels[..., :-1] *= pixels[..., -1:]
    large = enlarge(pixels)
    if has_alpha:
        large[..., :-1] = np.minimum(large[..., :-1] / np.maximum(large[..., -1:], 1e-6), 1)
    large *= white
    large = np.rint(large, out=large).astype(dtype)
    return Image.fromarray(large[..., 0] if large.shape[2] == 1 else large)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo", type=Path, metavar="PHOTO")
    parser.add_argument("out", type=Path, metavar="OUT")
    options = parser.parse_args()
    kind = Image.registered_extensions().get(options.out.suffix.lower())
    if kind not in Image.SAVE:
        parser.error(f"{options.out} needs the ending of a picture format, such as .png")
    try:
        with Image.open(options.photo) as photo:
            if options.out.exists() and options.out.samefile(options.photo):
                parser.error("OUT must not be PHOTO itself")
            large = upscale(ImageOps.exif_transpose(photo))
            profile = None if photo.mode == "CMYK" else photo.info.get("icc_profile")
        encoded = io.BytesIO()  # first, so that a format's refusal leaves an old OUT as it was
        large.save(encoded, kind, icc_profile=profile)
        options.out.write_bytes(encoded.getvalue())
    except (OSError, ValueError, MemoryError, Image.DecompressionBombError) as error:
        parser.exit(1, f"{parser.prog}: {error}\n")
    print(f"{options.out}: {large.width} x {large.height}")


if __name__ == "__main__":
    main()
