"""The examples in docs/tasks/embeddings.md run as they are printed, and do what the page says."""

import re
from pathlib import Path

import numpy as np
import pytest

PAGE = Path(__file__).resolve().parent.parent / "docs/tasks/embeddings.md"
SENTENCES, PATCHES = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)


@pytest.mark.slow
def test_off_topic_sentences(capsys):
    pytest.importorskip("onnxruntime")
    errors, names = pytest.importorskip("huggingface_hub.errors"), {}
    try:
        exec(SENTENCES, names)
    except errors.LocalEntryNotFoundError:
        pytest.skip("the encoder cannot be downloaded")
    assert f"# {capsys.readouterr().out}" in SENTENCES
    others = ["The ferry leaves at dawn.", "She won the final in three sets.", "My knee hurts."]
    assert (names["model"].predict(np.array([*map(names["embed"], others)])) == -1).all()


def test_a_memory_bank_of_patches(rng, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    textures = rng.standard_normal((6, 24))
    patches = textures[rng.integers(6, size=(206, 7, 9))] + rng.normal(0, 0.1, (206, 7, 9, 24))
    patches[204, 2, 5] += 3
    patches[201, 6, 0] += 1
    good, today = np.split(np.moveaxis(patches, -1, 1), [200])
    np.save("good.npy", good)
    np.save("today.npy", today)
    names = {}
    exec(PATCHES, names)
    heat = names["heat"]
    assert np.unravel_index(heat.argmax(), heat.shape) == (4, 2, 5)
    assert [image for image, _ in names["ranking"][:2]] == [4, 1]
    assert not (names["model"].held_out % 63).any()
    assert (len(names["positions"]), names["weights"].sum()) == (126, 200 * 63)
