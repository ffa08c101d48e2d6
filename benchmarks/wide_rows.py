"""Makes the real wide tables that `wide.py` runs on, each as rows `X` in FOLDER/NAME.h5.

python benchmarks/wide_rows.py FOLDER [NAME ...]

fashion784  Fashion-MNIST's training images
patch384    ResNet-18 features of the 28 × 28 patches of 160 photo crops, as PatchCore takes them
sift128     SIFT descriptors of photos
minilm384   all-MiniLM-L6-v2 embeddings of 30,000 of WordNet's example sentences

It needs Debian's dataset-fashion-mnist, mate-backgrounds, opencv-doc and wordnet-base, and the
Python packages opencv-python-headless, timm and sentence-transformers.
"""

import re
import sys
from pathlib import Path

import h5py
import numpy as np
import workloads

SHARE = Path("/usr/share")
CROPS, SENTENCES = 160, 30_000


def photos():
    import cv2

    folders = (SHARE / "backgrounds/mate/nature", SHARE / "doc/opencv-doc/examples")
    images = (cv2.imread(path) for folder in folders for path in sorted(folder.rglob("*.jpg")))
    return [image for image in images if image is not None and min(image.shape[:2]) >= 300]


def fashion784():
    return workloads.fashion_mnist()[0]


def patch384():
    import cv2
    import timm
    import torch
    from torch.nn.functional import avg_pool2d, interpolate

    network = timm.create_model(
        "resnet18.a1_in1k", pretrained=True, features_only=True, out_indices=(2, 3)
    ).eval()
    mean, deviation = network.pretrained_cfg["mean"], network.pretrained_cfg["std"]
    rng, images, rows = np.random.default_rng(0), photos(), []
    for number in range(CROPS):
        image = images[number % len(images)]
        side = int(min(image.shape[:2]) * rng.uniform(0.4, 0.9))
        top, left = (rng.integers(length - side) for length in image.shape[:2])
        square = image[top : top + side, left : left + side]
        pixels = cv2.resize(square, (224, 224), interpolation=cv2.INTER_AREA)[..., ::-1] / 255
        batch = torch.tensor((pixels - mean) / deviation).float().permute(2, 0, 1)[None]
        with torch.no_grad():
            maps = [avg_pool2d(layer, 3, 1, 1) for layer in network(batch)]
        maps = torch.cat([interpolate(one, size=28, mode="bilinear") for one in maps], 1)
        rows.append(maps[0].flatten(1).T.numpy())
    return np.concatenate(rows)


def sift128():
    import cv2

    figures = sorted((SHARE / "doc/opencv-doc/opencv4/html").glob("*.jpg"))
    images = photos() + [cv2.imread(path) for path in figures if path.stat().st_size > 40_000]
    sift = cv2.SIFT_create(contrastThreshold=0.01)
    found = (sift.detectAndCompute(image, None)[1] for image in images if image is not None)
    return np.concatenate([rows for rows in found if rows is not None])


def minilm384():
    from sentence_transformers import SentenceTransformer

    glosses = "".join(path.read_text() for path in sorted((SHARE / "wordnet").glob("data.*")))
    examples = sorted(set(re.findall(r'"([^"\n]{20,90})"', glosses)))
    chosen = np.random.default_rng(0).permutation(examples)[:SENTENCES].tolist()
    return SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2").encode(chosen)


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(parents=True, exist_ok=True)
    for make in (fashion784, patch384, sift128, minilm384):
        if make.__name__ in sys.argv[2:] or not sys.argv[2:]:
            rows = make().astype(np.float32)
            with h5py.File(Path(sys.argv[1]) / f"{make.__name__}.h5", "w") as file:
                file["X"] = rows
            print(make.__name__, rows.shape)
