import struct
import zlib

import numpy as np
import onnx
import pytest
from PIL import Image

import quantkit as qk
from quantkit import QuantkitWarning
from quantkit.data import image_folder, limits

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)


def model_taking(shape, element=onnx.TensorProto.FLOAT):
    x, y = (onnx.helper.make_tensor_value_info(name, element, shape) for name in "xy")
    graph = onnx.helper.make_graph([onnx.helper.make_node("Identity", ["x"], ["y"])], "g", [x], [y])
    return onnx.helper.make_model(graph)


@pytest.fixture
def folder(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "a.png")
    return tmp_path


def only_picture(folder, **options):
    ((picture,),) = image_folder(folder, **options)
    return picture


def as_pixels(picture):
    return np.rint(picture.transpose(1, 2, 0) * 255)


def test_normalises_in_the_order_of_the_models_channels(folder):
    mean, std = [0.1, 0.2, 0.3], [0.5, 1, 2]
    picture = only_picture(folder, size=(6, 8), mean=mean, std=std, bgr=True, layout="nhwc")
    assert picture.dtype == np.float32
    np.testing.assert_allclose(picture, (PIXELS[..., ::-1] / 255 - mean) / std, atol=1e-6)


def test_resize_rules(folder):
    np.testing.assert_array_equal(as_pixels(only_picture(folder, size=6)), PIXELS[:, 1:7])
    central = only_picture(folder, size=4, crop_fraction=4 / 6)
    np.testing.assert_array_equal(as_pixels(central), PIXELS[1:5, 2:6])
    boxed = as_pixels(only_picture(folder, size=8, resize="letterbox"))
    np.testing.assert_array_equal(boxed, np.pad(PIXELS, [(1, 1), (0, 0), (0, 0)], constant_values=114))
    stretched = Image.fromarray(PIXELS).resize((3, 12), Image.Resampling.BILINEAR)
    np.testing.assert_array_equal(as_pixels(only_picture(folder, size=(12, 3), resize="stretch")), stretched)


@pytest.mark.parametrize("shape", [(1, 1), (1, 5000), (5000, 1), (37, 91), (333, 7)])
@pytest.mark.parametrize("rule", ["crop", "stretch", "letterbox"])
def test_any_proportions(tmp_path, shape, rule):
    Image.new("RGB", shape, (114,) * 3).save(tmp_path / "a.png")
    assert (as_pixels(only_picture(tmp_path, size=(23, 40), resize=rule)) == np.full((23, 40, 3), 114)).all()


@pytest.mark.parametrize(
    ("name", "picture", "colour"),
    [
        ("grey.JPG", Image.new("L", (4, 4), 90), [90] * 3),
        ("alpha.png", Image.new("RGBA", (4, 4), (1, 2, 3, 128)), [1, 2, 3]),
        ("cmyk.tif", Image.new("CMYK", (4, 4), (255, 0, 0, 0)), [0, 255, 255]),
        ("palette.gif", Image.new("RGB", (4, 4), (255, 0, 0)), [255, 0, 0]),
        ("deep.png", Image.fromarray(np.full((4, 4), 100 * 257, np.uint16)), [100] * 3),
        ("deep.pgm", Image.fromarray(np.full((4, 4), 100 * 257, np.uint16)), [100] * 3),
        ("float.tiff", Image.fromarray(np.full((4, 4), 0.2, np.float32)), [51] * 3),
    ],
)
def test_pictures_of_every_mode(tmp_path, name, picture, colour):
    picture.save(tmp_path / name)
    assert (as_pixels(only_picture(tmp_path, size=4)) == colour).all()


def test_exif_rotation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(PIXELS)).save(tmp_path / "a.png", exif=exif)
    np.testing.assert_array_equal(as_pixels(only_picture(tmp_path, size=(6, 8))), PIXELS)


def test_nested_folders_in_order_with_strays_reported(folder, caplog):
    (folder / "b").mkdir()
    (folder / "b/loop").symlink_to(folder)
    for name in ("b/z.PNG", "b/c.png"):
        Image.fromarray(PIXELS).save(folder / name)
    for name in ("notes.txt", "._a.png"):
        (folder / name).write_text("no picture")
    pictures = image_folder(folder, size=4, batch_size=2)
    assert [file.name for file in pictures.files] == ["a.png", "c.png", "z.PNG"]
    assert [len(batch) for batch in [*pictures, *pictures]] == [2, 1, 2, 1]
    assert "Skipped 2 files" in caplog.text
    assert "notes.txt" in caplog.text
    assert str(pictures) == "3 pictures: crop to 4x4, RGB, NCHW, pixels / 255, mean 0 0 0, std 1 1 1"


@pytest.mark.parametrize("shape", [(1, 3, 5, 7), (1, 1, 5, 7), (1, 5, 7, 3), (1, 5, 7, 1)])
def test_the_model_supplies_size_channels_and_layout(folder, shape):
    assert next(iter(image_folder(folder, model=model_taking(shape)))).shape == shape


def test_a_uint8_model_gets_raw_pixels(folder):
    picture = only_picture(folder, model=model_taking(("n", 6, 8, 3), onnx.TensorProto.UINT8))
    np.testing.assert_array_equal(picture, PIXELS, strict=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "give size"),
        ({"model": model_taking(("n", 3, "h", "w"))}, "give size"),
        ({"model": model_taking(("n", 3, 5, 5)), "size": 4}, "the model takes 5x5"),
        ({"model": model_taking(("n", 10))}, "four axes"),
        ({"model": model_taking(("n", 4, 5, 5))}, "4 channels"),
        ({"size": 0}, "size is 0"),
        ({"size": 10**6}, "size is"),
        ({"size": 4, "resize": "fit"}, "letterbox"),
        ({"size": 4, "std": 0}, "above 0"),
        ({"size": 4, "mean": [1, 2]}, "one number, or 3"),
        ({"size": 4, "mean": 127, "std": 128}, "divide"),
        ({"size": 4, "batch_size": 0}, "batch_size"),
    ],
)
def test_bad_options(folder, options, message):
    with pytest.raises(qk.QuantkitError, match=message):
        image_folder(folder, **options)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda whole: b"", "empty"),
        (lambda whole: whole[:80], "cut short"),
        (lambda whole: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (lambda whole: b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 4 4\n", "another kind"),
    ],
)
def test_a_damaged_picture_is_named(folder, damage, message):
    (folder / "a.png").write_bytes(damage((folder / "a.png").read_bytes()))
    with pytest.raises(qk.DataError, match=f"a.png.*{message}"):
        only_picture(folder, size=4)


@pytest.mark.parametrize("side", [13_000, 100_000])
def test_a_huge_picture_is_refused_from_its_header(folder, side):
    content = bytearray((folder / "a.png").read_bytes())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (folder / "a.png").write_bytes(content)
    with pytest.raises(qk.DataError, match=f"{limits.PICTURE_PIXELS:,} pixels"):
        only_picture(folder, size=4)


def test_no_pictures(tmp_path):
    (tmp_path / "a.heic").touch()
    with pytest.raises(qk.DataError, match=r"no pictures.*a\.heic"):
        image_folder(tmp_path, size=4)
    with pytest.raises(qk.DataError, match="not a folder"):
        image_folder(tmp_path / "absent", size=4)


def test_thumbnails_in_system_folders_are_no_samples(folder):
    (folder / "@eaDir/a.png").mkdir(parents=True)
    Image.fromarray(PIXELS).save(folder / "@eaDir/a.png/thumbnail.jpg")
    assert image_folder(folder, size=4).files == (folder / "a.png",)


@pytest.mark.parametrize(("white", "warnings"), [(255, 1), (4095, 1), (65535, 0)])
def test_sixteen_bit_pictures_share_the_white_level_of_the_brightest(
    tmp_path, caplog, recwarn, white, warnings
):
    for name, share in (("dark.png", 0.04), ("light.png", 0.8)):
        Image.fromarray(np.full((4, 4), round(share * white), np.uint16)).save(tmp_path / name)
    (batch,) = image_folder(tmp_path, size=4)
    assert [np.unique(np.rint(x * 255)).item() for x in batch] == [10, 204]
    assert caplog.text.count(f"White is taken to be {white};") == warnings
    assert [(w.category, w.filename) for w in recwarn] == [(QuantkitWarning, __file__)] * warnings
