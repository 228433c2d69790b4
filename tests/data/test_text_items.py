import pytest
from input_files import FORMATS, assert_rejected, encode_grey_png, write_table

from pytest_leakage import ProbeSet, embed
from pytest_leakage.data.items import are_images, compute_content_key

TEXTS = ["a.jpg", "b.jpg", "c.jpg", 'She said "no", twice.\nThen left', "C:\\temp", "nan"]


@pytest.fixture(autouse=True)
def colliding_image_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a.jpg", "b.jpg", "photo"):
        (tmp_path / name).write_bytes(encode_grey_png(0))


@pytest.mark.parametrize("suffix", FORMATS)
def test_texts_are_passed_to_the_embedder_unchanged(tmp_path, suffix):
    path = write_table(tmp_path / f"l{suffix}", {"Text": TEXTS, "dialect": list("xyxyxy")})
    probe_set = ProbeSet.from_table(path).balanced("dialect")
    received_items = set()

    def embed_texts(texts):
        received_items.update((type(text), text) for text in texts)
        return [[len(text), ord(text[0])] for text in texts]

    vectors = embed(probe_set, embed_texts).vectors
    assert received_items == {(str, text) for text in TEXTS}
    assert vectors.tolist() == embed_texts(probe_set.items)
    assert probe_set.labels == {
        "dialect": tuple("xy"[TEXTS.index(text) % 2] for text in probe_set.items)
    }


def test_text_content_key_is_independent_of_existing_files(tmp_path):
    path = write_table(tmp_path / "l.csv", {"sentence": ["a.jpg", "hello"], "dialect": "xy"})
    keys = [compute_content_key(item, 0) for item in ProbeSet.from_table(path).items]
    (tmp_path / "a.jpg").unlink()
    assert keys == [compute_content_key("a.jpg", 0), compute_content_key("hello", 0)]


def test_text_column_is_an_attribute_if_a_file_column_exists(tmp_path):
    probe_set = ProbeSet.from_table(
        write_table(tmp_path / "l.csv", {"text": "x", "file": ["a.jpg"]})
    )
    assert (probe_set.items, probe_set.labels) == ((tmp_path / "a.jpg",), {"text": ("x",)})


def test_are_images_is_false_if_a_minority_of_texts_name_images():
    assert not are_images(["photo", "good morning", "good night"])
    assert are_images(["gone", "photo", "photo"])


def test_empty_text_and_detector_on_texts_are_rejected(tmp_path):
    path = write_table(tmp_path / "l.jsonl", {"text": ["hello", " "], "dialect": "xy"})
    assert_rejected(
        ProbeSet.from_table, path, match="row 2 below the table's header has labels but no text"
    )
    texts = ProbeSet.from_table(write_table(path, {"text": ["a.jpg"], "dialect": "x"}))
    assert_rejected(embed, texts, len, len, match="contains texts")
