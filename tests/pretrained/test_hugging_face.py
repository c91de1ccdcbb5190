"""Checkpoints that transformers wrote, against what `make_fixtures.py` recorded of it."""

import json
import pathlib
import shutil
import subprocess
import sys

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file

import hybrid_jax
from hybrid_jax import ConfigError, HybridLM, load_pretrained
from hybrid_jax.checks.accuracy import relative_error
from hybrid_jax.pretrained import families

FOLDER = pathlib.Path(__file__).parent / "fixtures"
NAMES = ["olmo_hybrid", "olmo_hybrid_options", "mamba", "mamba2", "llama"]
UP = "model.layers.1.mlp.up_proj.weight"

forward = nnx.jit(HybridLM.__call__)


def edited(tmp_path, name, settings=(), tensors=lambda x: x):
    """A copy in one file."""
    config = json.loads((FOLDER / name / "config.json").read_text()) | dict(settings)
    (tmp_path / "config.json").write_text(json.dumps(config))
    shards = map(load_file, (FOLDER / name).glob("*.safetensors"))
    stored = {key: x for shard in shards for key, x in shard.items()}
    save_file(tensors(stored), tmp_path / "model.safetensors")
    return tmp_path


@pytest.mark.parametrize("name", NAMES)
def test_logits_match(name):
    expected = np.load(FOLDER / f"{name}.npz")
    logits = forward(load_pretrained(FOLDER / name), expected["tokens"])
    np.testing.assert_allclose(logits, expected["logits"], atol=1e-4, rtol=0)


@pytest.mark.thorough
@pytest.mark.parametrize("name", NAMES)
def test_greedy_continuations_match(name):
    expected = np.load(FOLDER / f"{name}.npz")
    rows = hybrid_jax.generate(load_pretrained(FOLDER / name), expected["tokens"][:, :9], 12)
    assert rows == expected["greedy"].tolist()


def test_olmo_filters_may_be_split_by_their_own_sizes(tmp_path):
    def resplit(stored):
        names = [f"model.layers.0.linear_attn.{x}_conv1d.weight" for x in "qkv"]
        parts = np.split(np.concatenate([stored[name] for name in names]), [12, 24])
        return stored | dict(zip(names, parts, strict=True))

    folders = FOLDER / "olmo_hybrid", edited(tmp_path, "olmo_hybrid", tensors=resplit)
    np.testing.assert_array_equal(
        *(load_pretrained(x).blocks[0].mixer.conv.kernel[...] for x in folders)
    )


def test_the_7b_config_has_the_published_parameters_and_no_rotation():
    settings = families.Settings(json.loads((FOLDER / "olmo_hybrid_7b.json").read_text()))
    config, sources = families.translate(settings, {})
    model = nnx.eval_shape(lambda: HybridLM(config, rngs=nnx.Rngs(0)))
    counts = json.loads((FOLDER.parents[1] / "models/fixtures/parameter_counts.json").read_text())
    stored = sum(np.prod(piece.shape) for pieces in sources.values() for piece in pieces)
    assert model.parameter_count() == stored == counts["olmo_hybrid"]
    assert {layer.positions for layer in config.layers[3::4]} == {"none"}
    logits = nnx.eval_shape(HybridLM.__call__, model, jax.ShapeDtypeStruct((1, 4096), np.int32))
    assert logits.shape == (1, 4096, 100352)


def test_matrices_keep_the_stored_dtype_unless_another_is_asked_for(tmp_path):
    edited(tmp_path, "mamba", tensors=lambda x: {k: x[k].astype(jnp.bfloat16) for k in x})
    narrow, wide = load_pretrained(tmp_path), load_pretrained(tmp_path, dtype="float32")
    mixer = narrow.blocks[0].mixer
    assert narrow.embedding.embedding.dtype == mixer.input.kernel.dtype == jnp.bfloat16
    assert mixer.log_decay_rate.dtype == wide.embedding.embedding.dtype == jnp.float32
    tokens = np.load(FOLDER / "mamba.npz")["tokens"]
    assert 0 < relative_error(forward(narrow, tokens), forward(wide, tokens)) < 5e-2


ON_A_MESH = """
import sys, jax, numpy as np, hybrid_jax
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)
model = hybrid_jax.load_pretrained(sys.argv[1], mesh=jax.make_mesh((2, 2), ("a", "b")))
assert model.head.kernel[...].addressable_shards[0].data.shape == (16, 6)
expected = np.load(sys.argv[1] + ".npz")
assert hybrid_jax.generate(model, expected["tokens"][:, :9], 12) == expected["greedy"].tolist()
"""


@pytest.mark.thorough
def test_a_model_split_over_a_mesh_generates_the_same():
    subprocess.run([sys.executable, "-c", ON_A_MESH, FOLDER / "olmo_hybrid"], check=True)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("llama", {"model_type": "gpt2"}, "model_type 'gpt2'"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act='gelu' is not supported"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("llama", {"rope_scaling": {"rope_type": "yarn"}}, "rope_type='yarn'"),
        ("llama", {"intermediate_size": 21}, r"down_proj.weight is \[16, 20\], not \[16, 21\]"),
        ("llama", {"tie_word_embeddings": True}, "lm_head.weight is not model.embed_tokens"),
        ("olmo_hybrid", {"layer_types": ["sliding_attention"] * 2}, "'sliding_attention'"),
        ("mamba2", {"time_step_limit": [0.0, 0.1]}, "time_step_limit"),
    ],
)
def test_an_unsupported_option_is_named(tmp_path, name, settings, message):
    with pytest.raises(ConfigError, match=message):
        load_pretrained(edited(tmp_path, name, settings))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: {k: x[k] for k in x if k != UP}, f"missing tensors: {UP}"),
        (lambda x: x | {"model.other": x[UP].copy()}, "extra tensors: model.other"),
        (lambda x: x | {UP: x[UP].T.copy()}, f"misshapen tensors: {UP}"),
        (lambda x: x | {UP: x[UP].astype(np.int8)}, f"{UP} is I8"),
    ],
)
def test_a_wrong_tensor_is_named(tmp_path, change, message):
    with pytest.raises(ConfigError, match=message):
        load_pretrained(edited(tmp_path, "olmo_hybrid", tensors=change))


def test_damaged_absent_and_pickled_files_are_named(tmp_path):
    folder = shutil.copytree(FOLDER / "olmo_hybrid", tmp_path / "model")
    shard = sorted(folder.glob("*.safetensors"))[-1]
    shard.write_bytes(shard.read_bytes()[:-10])
    with pytest.raises(ConfigError, match=f"{shard.name} is damaged"):
        load_pretrained(folder)
    shard.rename(folder / "pytorch_model.bin")
    with pytest.raises(ConfigError, match=f"{shard.name}, which is not a file"):
        load_pretrained(folder)
    (folder / "model.safetensors.index.json").unlink()
    with pytest.raises(ConfigError, match="Pickled weights are never opened"):
        load_pretrained(folder)
    with pytest.raises(ConfigError, match="absent is not a folder"):
        load_pretrained(tmp_path / "absent")


def test_a_hub_id_fetches_only_the_config_and_safetensors(monkeypatch):
    def download(name, revision, allow_patterns):
        assert (name, revision) == ("someone/model", "v1")
        offered = ["config.json", "pytorch_model.bin", "model-00001-of-00002.safetensors", "a.py"]
        fetched = huggingface_hub.utils.filter_repo_objects(offered, allow_patterns=allow_patterns)
        assert list(fetched) == offered[::2]
        return str(FOLDER / "mamba")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert load_pretrained("someone/model", revision="v1").config.layers[0].name == "mamba"
