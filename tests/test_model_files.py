"""What counts as a change of the model, and who notices it. tests/faults/test_changed_model.py has whole servers."""

import os
import shutil
import zlib
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from moray.config.engine import EngineConfig
from moray.config.serve import ServeConfig
from moray.errors import ModelChanged
from moray.frontend.frontend import Frontend
from moray.models.registry import StoredModel
from tests.checkpoints import flip_a_bit, write_tiny

EXPERT = "model.layers.1.block_sparse_moe.experts.5.w2.weight"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Its file of weights is sampled as thinly as a large model's."""
    monkeypatch.setattr("moray.model_files.SAMPLE_BYTES", 256)
    return write_tiny(tmp_path / "model", "mixtral")


def load(folder, pin=None, experts=range(8)):
    """As a rank does."""
    model = StoredModel(EngineConfig(model=str(folder)), pin)
    weights = model.weights
    weights.ends()
    for layer in (0, 1):
        weights.layer(layer)
        for expert in experts:
            weights.expert(layer, expert)
        weights.source.release()
    return model


def test_copies_and_touched_files_are_the_same_model(folder, tmp_path):
    first = load(folder)
    load(shutil.copytree(folder, tmp_path / "elsewhere", copy_function=shutil.copy), first.files.pin)
    for path in folder.iterdir():
        os.utime(path, (1, 1))
    (folder / "README.md").write_text("nothing reads this")
    load(folder, first.files.pin)
    first.files.audit()


def test_one_bit_between_the_samples_is_refused_by_whoever_would_load_it(folder):
    survivor = load(folder, experts=range(4))
    survivor.files.pin.merge(load(folder, experts=range(4, 8)).files.pin, "another node")
    flip_a_bit(folder, EXPERT)
    load(folder, survivor.files.pin, experts=range(4))  # it reads nothing that differs
    with pytest.raises(ModelChanged, match=r"model\.safetensors has changed"):
        load(folder, survivor.files.pin)
    with pytest.raises(ModelChanged, match=r"model\.safetensors has changed"):
        survivor.files.audit()
    survivor.weights.expert(1, 5)
    with pytest.raises(ModelChanged, match=r"model\.safetensors has changed"):
        survivor.weights.source.release()
    flip_a_bit(folder, EXPERT)
    survivor.files.audit()


def test_a_mapping_that_outlasts_a_check_follows_its_file(folder, tmp_path):
    """Otherwise one file's bytes would pass by another's checksums, and a shortened file would end the process."""
    weights, path = load(folder).weights, folder / "model.safetensors"
    right, spare = weights.expert(1, 5).down.codes.clone(), shutil.copy(path, tmp_path)
    flip_a_bit(folder, EXPERT)
    weights.expert(0, 0)
    weights.source.take_check()
    Path(spare).replace(path)
    assert weights.expert(1, 5).down.codes.equal(right)
    weights.source.take_check()()
    os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(ModelChanged):
        weights.expert(1, 5)


def test_a_file_that_is_restored_between_a_read_and_its_check_is_refused(folder, tmp_path):
    weights, path = load(folder).weights, folder / "model.safetensors"
    spare = shutil.copy(path, tmp_path)
    flip_a_bit(folder, EXPERT)
    weights.expert(1, 5)
    Path(spare).replace(path)
    with pytest.raises(ModelChanged, match=r"model\.safetensors was written to"):
        weights.source.release()
    weights.expert(1, 5)
    path.chmod(0o400)
    weights.source.release()


def test_one_row_of_stacked_experts(tmp_path, monkeypatch):
    monkeypatch.setattr("moray.model_files.SAMPLE_BYTES", 256)
    pin = load(write_tiny(tmp_path)).files.pin
    flip_a_bit(tmp_path, "model.layers.0.block_sparse_moe.input_linear.weight")  # in the middle, which is expert 4
    load(tmp_path, pin, experts=[0, 1, 2, 3, 5, 6, 7])
    with pytest.raises(ModelChanged):
        load(tmp_path, pin, experts=[4])


def test_nodes_that_start_with_different_copies(folder, tmp_path):
    other = shutil.copytree(folder, tmp_path / "other")
    flip_a_bit(other, "model.layers.0.self_attn.o_proj.weight")
    with pytest.raises(ModelChanged, match=r"model\.safetensors on 10\.0\.0\.2 has changed"):
        load(folder).files.pin.merge(load(other).files.pin, "10.0.0.2")


def add_a_shard(folder):
    save_file({EXPERT: -load_file(folder / "model.safetensors")[EXPERT]}, folder / "patch.safetensors")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda folder: (folder / "config.json").write_text("{"), r"config\.json has changed"),
        (
            lambda folder: (folder / "generation_config.json").write_text("{}"),
            r"generation_config\.json has been added",
        ),
        (lambda folder: (folder / "model.safetensors").unlink(), r"model\.safetensors has gone missing"),
        (lambda folder: os.truncate(folder / "model.safetensors", 9000), r"model\.safetensors has changed"),
        (add_a_shard, r"patch\.safetensors has been added"),
    ],
)
def test_a_new_rank_names_the_file(folder, change, message):
    pin = load(folder).files.pin
    change(folder)
    with pytest.raises(ModelChanged, match=message):
        load(folder, pin)


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"])
def test_a_new_ingress_names_the_file_that_a_rank_does_not_mind(folder, name):
    pin = load(folder).files.pin
    with (folder / name).open("a") as file:
        file.write("\n")
    with pytest.raises(ModelChanged, match=name):
        Frontend(ServeConfig(model=str(folder)), pin=pin)
    load(folder, pin)


def test_checksums_depend_on_neither_the_buffer_nor_the_threads(folder, monkeypatch):
    whole = load(folder).files.pin
    monkeypatch.setattr("moray.model_files.BUFFER_BYTES", 1000)
    monkeypatch.setattr("moray.model_files.THREAD_BYTES", 10_000)
    assert load(folder).files.pin == whole
    data = (folder / "model.safetensors").read_bytes()
    for (start, stop), checksum in whole.tensors["model.safetensors"].items():
        assert checksum == zlib.crc32(data[start:stop])
