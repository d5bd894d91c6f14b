import pytest

from trainer.errors import ConfigError
from trainer.recipes.files.manifest import read_manifest

CSV = 'image,caption\na.png,"Café; red, big"\nb.png,7\n'
JSONL = '{"image": "a.png", "caption": "Café; red, big"}\n{"image": "b.png", "caption": 7}\n'


def read(tmp_path, name, content):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_manifest(tmp_path / name, ["image", "caption"])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.csv", CSV),
        ("bom.CSV", CSV.encode("utf-8-sig")),
        ("windows.csv", CSV.replace("\n", "\r\n").encode("cp1252")),
        ("mac.csv", CSV.replace("\n", "\r")),
        ("unicode.txt", "image\tcaption\na.png\tCafé; red, big\nb.png\t7".encode("utf-16")),
        ("semicolons.csv", 'sep=;\n\nid;Caption ;File Name\n1;"Café; red, big";a.png;\n;;\n\n2;7;b.png\n'),
        ("titled.csv", "My pictures, 2024\n\n" + CSV),
        ("spaced.csv", CSV.replace("png,", "png, ")),
        ("plain.jsonl", JSONL),
        ("bom.jsonl", ("\n" + JSONL.replace("\n", "\r\n\r\n")).encode("utf-8-sig")),
        ("list.json", "[\n" + JSONL.replace("}\n{", "},\n{") + "]"),
    ],
)
def test_a_manifest_reads_alike_however_it_was_saved(tmp_path, name, content):
    rows = [(row.text("image"), row.text("caption")) for row in read(tmp_path, name, content)]
    assert rows == [("a.png", "Café; red, big"), ("b.png", "7")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("m.csv", CSV + "\nc.png,red, big\n", "line 5: .*more cells than the header"),
        ("m.csv", CSV + 'c.png,"open\nd.png,x\n', "line 4: not valid CSV"),
        ("m.csv", CSV + "c.png\n", "line 4: caption is missing or empty"),
        ("m.csv", "a.png,a cat\n", "needs a header row with image, caption"),
        ("m.csv", "image,caption,caption\n", "two columns are called caption"),
        ("m.csv", "image,caption\n", "has no rows"),
        ("m.jsonl", JSONL + "\n{'image': 1}\n", "line 4: not valid JSON"),
        ("m.jsonl", JSONL + '\n{"image": "c.png", "caption": null}', "line 4: caption is missing"),
        ("m.jsonl", '{"image": "c.png", "caption": {"en": "x"}}', "line 1: caption must be a text"),
    ],
)
def test_a_bad_row_is_named_by_file_and_line(tmp_path, name, content, message):
    with pytest.raises(ConfigError, match=f"{name}.*{message}"):
        read(tmp_path, name, content)


def test_a_missing_image_is_named_with_its_row(tmp_path):
    with pytest.raises(ConfigError, match=r"m\.csv, line 3: .*b\.png does not exist"):
        read(tmp_path, "m.csv", CSV)[1].file("image")


def test_a_list_that_pandas_wrote_into_a_cell_is_a_list(tmp_path):
    rows = read(tmp_path, "m.csv", "image,caption\na.png,\"['one', 'two']\"\nb.png,['sic] [sic]\n")
    assert [row.cells["caption"] for row in rows] == [("one", "two"), ("['sic] [sic]",)]
