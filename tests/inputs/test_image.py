"""Awkward files give the picture as a person sees it."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from embedkit.inputs.base import Unreadable
from embedkit.inputs.image import ImageTransform, open_picture

GREY = np.add.outer(np.arange(40) * 2, np.arange(60) * 2).astype(np.uint8)
COLOUR = np.stack([GREY, 255 - GREY, GREY // 2], axis=-1)


def seen(picture, path, kind=None, **options):
    picture.save(path, kind, **options)
    return np.asarray(open_picture(str(path))).astype(int)


@pytest.mark.parametrize(
    ("orientation", "stored"),
    [(3, np.rot90(COLOUR, 2)), (6, np.rot90(COLOUR)), (8, np.rot90(COLOUR, -1)), (2, COLOUR[:, ::-1])],
)
@pytest.mark.parametrize("kind", ["JPEG", "TIFF", "WEBP"])
def test_exif_rotation(orientation, stored, kind, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = orientation
    assert np.abs(seen(Image.fromarray(stored), tmp_path / "x", kind, exif=exif) - COLOUR).mean() < 3


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        (GREY, "PNG"),
        (GREY.astype(np.uint16) * 257, "PNG"),
        (GREY.astype(np.uint16) * 257, "TIFF"),
        (GREY.astype(np.int32) * 257, "TIFF"),
        (GREY / np.float32(255), "TIFF"),
    ],
)
def test_greys_of_any_depth(values, kind, tmp_path):
    assert np.array_equal(seen(Image.fromarray(values), tmp_path / "x", kind), np.dstack([GREY] * 3))


@pytest.mark.parametrize(
    ("mode", "kind"),
    [("CMYK", "JPEG"), ("CMYK", "TIFF"), ("P", "PNG"), ("P", "GIF"), ("RGB", "WEBP"), ("RGBA", "PNG")],
)
def test_colours_under_a_wrong_extension(mode, kind, tmp_path):
    picture = Image.fromarray(COLOUR).convert(mode, palette=Image.Palette.ADAPTIVE)
    assert np.abs(seen(picture, tmp_path / "x.bmp", kind) - COLOUR).mean() < 3


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_black_on_transparent_is_black_on_white(mode, tmp_path):
    ink = np.zeros((8, 8, 4), np.uint8)
    ink[:4, :, 3] = 255
    pixels = seen(Image.fromarray(ink).convert(mode), tmp_path / "x.png")
    assert (pixels[:4].max(), pixels[4:].min()) == (0, 255)


def test_a_truncated_jpeg_is_unreadable(tmp_path):
    Image.fromarray(COLOUR).resize((400, 400)).save(path := tmp_path / "x.jpg")
    path.write_bytes(path.read_bytes()[:-1500])
    with pytest.raises(Unreadable, match="truncated"):
        open_picture(str(path))


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [16_000, 100_000])
def test_too_many_pixels_are_refused_from_the_header(side, tmp_path):
    Image.new("L", (1, 1)).save(path := tmp_path / "x.png")
    content = bytearray(path.read_bytes())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    path.write_bytes(content)
    with pytest.raises(Unreadable, match="limit of 250,000,000 pixels"):
        open_picture(str(path))


def test_a_thin_strip_is_cropped_without_being_enlarged_whole():
    strip = np.zeros((1, 3_000_000, 3), np.uint8)
    strip[:, 1_400_000:1_600_000] = 200
    steps = ImageTransform((256, 256), (224, 224), False, "bilinear", (0, 0, 0), (1, 1, 1))
    assert np.array_equal(steps.fit(Image.fromarray(strip)), np.full((224, 224, 3), 200))


def test_augmentation_crops_and_flips_as_the_paper_says(tmp_path):
    ramp = np.arange(256, dtype=np.uint8)
    Image.fromarray(np.dstack([*np.meshgrid(ramp, ramp), np.zeros((256, 256), np.uint8)])).save(
        tmp_path / "x.png"
    )
    steps, rng = (
        ImageTransform((128, 128), (128, 128), False, "bilinear", (0, 0, 0), (1, 1, 1)),
        np.random.default_rng(0),
    )
    crops = np.array([steps.read_augmented(str(tmp_path / "x.png"), True, rng) for _ in range(200)], int)
    widths, heights = crops[:, 0, -1, 0] - crops[:, 0, 0, 0], crops[:, -1, 0, 1] - crops[:, 0, 0, 1]
    areas, aspects = np.abs(widths) * heights / 254**2, np.abs(widths) / heights
    assert 0.68 < areas.min() < 0.73 and 0.93 < areas.max() < 1.01
    assert 0.73 < aspects.min() < 0.8 and 1.25 < aspects.max() < 1.36
    assert np.mean(widths < 0) == pytest.approx(0.5, abs=0.1)
