"""Image completion tasks, and the loaders of public image data sets."""

import gzip
import pickle

import numpy as np
import pytest
import scipy.io
import torch
from PIL import Image
from torchvision import datasets

import pyro_np as pnp
from pyro_np.data import ImageTasks, load_image_tasks
from tests.support import PIXELS, write_idx_files


def reconstruct_image(batch):
    """Return the first task's pixels, `[height, width, channels]`, given that x in [0, 1] spans 32 pixels."""
    x, y, mask = (values[0] for values in batch.get_all_points())
    indices = (x[mask] * 31).round().long()
    image = torch.full((*(indices.amax(0) + 1), y.shape[1]), -1.0)
    image[indices[:, 0], indices[:, 1]] = y[mask]
    return (image * 255).round().numpy()


@pytest.mark.parametrize("context", ["random", "half", "top", np.eye(32, dtype=bool)])
def test_task_contains_every_pixel_once(context):
    batch = ImageTasks(PIXELS, PIXELS[:1], context=context).batch(1)
    assert batch.get_all_points().mask.sum() == 1024
    assert (reconstruct_image(batch) == PIXELS[0]).all()
    if isinstance(context, np.ndarray):
        assert torch.equal(*batch.x_context.unbind(-1))
    elif context == "top":
        assert batch.x_context[..., 0].max() < 0.5 < batch.x_target[..., 0].min()


def test_splits_are_disjoint(tmp_path):
    np.savez(tmp_path / "images.npz", images=PIXELS)
    splits = list(pnp.data.load(str(tmp_path / "images.npz")).images.values())
    assert len(torch.cat(splits).unique(dim=0)) == sum(map(len, splits)) == 30


def test_float_images_are_rejected():
    with pytest.raises(ValueError, match="expected uint8"):
        ImageTasks(PIXELS / 255)


def test_mnist_and_zsmm_load_from_idx_files(tmp_path):
    write_idx_files(tmp_path, "MNIST")
    mnist = load_image_tasks("mnist", tmp_path, download=False)
    assert (mnist.images["test"][0, ..., 0].numpy() == PIXELS[0, :28, :28, 0]).all()

    zsmm = load_image_tasks("zsmm", tmp_path, download=False)
    assert reconstruct_image(zsmm.batch(1, "train")).shape == (32, 32, 1)
    assert reconstruct_image(zsmm.batch(1, "test")).shape == (56, 56, 1)


def test_cifar_and_svhn_load_from_their_file_formats(tmp_path, monkeypatch):
    for module in datasets.cifar, datasets.svhn:
        monkeypatch.setattr(module, "check_integrity", lambda *_: True)
    directory = tmp_path / "cifar-10-batches-py"
    directory.mkdir()
    content = {"data": PIXELS.transpose(0, 3, 1, 2).reshape(30, -1), "labels": [0] * 30, "label_names": ["a"]}
    for name in "test_batch", "batches.meta", *(f"data_batch_{index}" for index in range(1, 6)):
        (directory / name).write_bytes(pickle.dumps(content))
    for split in "train", "test":
        scipy.io.savemat(tmp_path / f"{split}_32x32.mat", {"X": PIXELS.transpose(1, 2, 3, 0), "y": np.ones((30, 1))})

    for name in "cifar10", "svhn":
        assert (load_image_tasks(name, tmp_path, download=False).images["test"].numpy() == PIXELS).all()


def test_celeba_loads_from_its_file_format(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.celeba, "check_integrity", lambda *_: True)
    directory = tmp_path / "celeba"
    (directory / "img_align_celeba").mkdir(parents=True)
    for index in range(4):
        Image.new("RGB", (178, 218), (60 * index,) * 3).save(directory / f"img_align_celeba/{index}.jpg")
    rows = "0.jpg 0\n1.jpg 0\n2.jpg 2\n3.jpg 2\n"  # Partition 0 is the training split, and 2 the test split.
    for name in "list_eval_partition", "identity_CelebA":
        (directory / f"{name}.txt").write_text(rows)
    for name in "bbox", "landmarks_align", "attr":
        (directory / f"list_{name}_celeba.txt").write_text("4\nname\n" + rows)

    images = load_image_tasks("celeba", tmp_path, download=False).images["test"]
    assert images.shape == (2, 32, 32, 3)
    assert images.unique().tolist() == [120, 180]


def test_missing_data_set_error_names_the_expected_files(tmp_path):
    with pytest.raises(ValueError, match=r"images-idx3-ubyte .* FashionMNIST/raw/"):
        load_image_tasks("fashion-mnist", tmp_path, download=False)


def test_download_exception_becomes_a_value_error(tmp_path, monkeypatch):
    class DownloadError(Exception):
        pass

    def fail_download(_):
        raise DownloadError("Too many users have viewed this file")

    monkeypatch.setattr(datasets.CelebA, "download", fail_download)
    with pytest.raises(ValueError, match=r"cannot get celeba \(Too many users"):
        load_image_tasks("celeba", tmp_path)


def test_real_mnist_has_the_expected_split_sizes(real_data, tmp_path):
    directory = tmp_path / "MNIST" / "raw"
    directory.mkdir(parents=True)
    for path in (real_data / "mnist").glob("*.gz"):
        (directory / path.stem).write_bytes(gzip.decompress(path.read_bytes()))
    splits = load_image_tasks("mnist", tmp_path).images.values()
    assert [len(images) for images in splits] == [57_000, 3000, 10_000]
