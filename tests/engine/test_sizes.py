"""What a model is estimated to weigh, against what the engine allocates."""

from contextlib import closing

import gguf
import numpy as np
import pytest

from keepwarm.engine.allocation import Allocation
from keepwarm.engine.context import Chunk, Context
from keepwarm.engine.estimate import Estimate
from keepwarm.engine.header import read_metadata
from keepwarm.engine.log import engine_lines
from keepwarm.engine.model import Model
from keepwarm.engine.shape import read_shape, shape_of
from keepwarm.engine.sizes import StateSizes, state_sizes
from keepwarm.errors import SetupError
from keepwarm.prompt import as_tokens
from keepwarm.runtime.loading import measure
from keepwarm.settings import MIB, EngineSettings
from tests.engine.machines import GIB, described
from tests.support.gguf_files import finish
from tests.support.models import KINDS


@pytest.mark.parametrize("row_type", ["f16", "q8_0"])
@pytest.mark.parametrize("kind", KINDS)
def test_estimates_match_what_the_engine_saves(tiny_model, kind, row_type):
    settings = EngineSettings(threads=1, key_type=row_type, value_type=row_type)
    with (
        closing(Model(tiny_model(kind), settings)) as model,
        closing(Context(model, settings, 512)) as context,
    ):
        totals = []
        for position in (0, 100):
            context.decode([Chunk(0, position, as_tokens(range(100)), False)])
            totals.append(context.state_size(0))
    sizes = state_sizes(read_metadata(tiny_model(kind)), row_type, row_type)
    assert sizes.token * 100 == totals[1] - totals[0]
    assert sizes.checkpoint == pytest.approx(totals[1] - 200 * sizes.token, abs=400)  # the headers


def test_a_27b_hybrid():
    sizes = state_sizes(
        described(
            "qwen35",
            block_count=64,
            attention__head_count=24,
            attention__head_count_kv=4,
            attention__key_length=256,
            attention__value_length=256,
            ssm__conv_kernel=4,
            ssm__inner_size=6144,
            ssm__state_size=128,
            ssm__group_count=16,
        )
    )
    assert (sizes.token // 1024, sizes.checkpoint // MIB) == (64, 149)


def test_layers_listed_one_by_one_are_read_from_the_file(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "lfm2")
    writer.add_block_count(3)
    writer.add_embedding_length(64)
    writer.add_head_count(2)
    writer.add_head_count_kv([0, 1, 0])
    writer.add_shortconv_l_cache(3)
    writer.add_tags(["a list of strings"])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    assert state_sizes(read_metadata(tmp_path / "m.gguf")) == StateSizes(2 * 32 * 2 + 12, 2 * (64 * 2) * 4)


def test_a_damaged_header_is_a_clear_error(tmp_path):
    (tmp_path / "m.gguf").write_bytes(b"GGUF\3\0\0\0 and then nonsense")
    with pytest.raises(SetupError, match="not a usable GGUF model"):
        read_metadata(tmp_path / "m.gguf")


@pytest.mark.parametrize("kind", KINDS)
def test_a_trial_load_predicts_what_the_real_one_allocates(tiny_model, kind):
    path, settings = tiny_model(kind), EngineSettings(threads=1)
    estimate = Estimate(read_shape(path, settings), []).corrected(
        settings, 8192, measure(path, settings, 8192)
    )
    with closing(Model(path, settings)) as model, engine_lines() as lines:
        Context(model, settings, 8192).close()
    pool = Allocation.read(lines)
    allocated = model.allocation.weights.total() + pool.state.total() + pool.work.total()
    assert estimate.state_scale == pytest.approx(1, abs=0.03), "the header alone gives the state's size"
    assert estimate.usage(settings, 8192) == {"CPU": pytest.approx(allocated, abs=MIB / 10)}
    assert model.allocation.layers == {"CPU": len(estimate.shape.layers)}


def test_every_part_of_a_split_model_is_weighed(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama", split_max_tensors=1)
    writer.add_block_count(3)
    for layer in range(3):
        writer.add_tensor(f"blk.{layer}.attn_q.weight", np.zeros(32 * (layer + 1), np.float32))
    finish(writer)
    first = tmp_path / "m-00001-of-00003.gguf"
    layers = read_shape(first, EngineSettings()).layers
    assert [sum(layer.tensors.values()) for layer in layers] == [128, 256, 384, 0]
    (tmp_path / "m-00003-of-00003.gguf").unlink()
    with pytest.raises(SetupError, match=r"no model file at .*m-00003-of-00003"):
        read_shape(first, EngineSettings())


def test_tensors_are_counted_where_the_engine_puts_them():
    metadata = described("llama", block_count=2, nextn_predict_layers=1)
    tensors = {
        "token_embd.weight": 7,
        "per_layer_token_embd.weight": 5 * GIB,
        "blk.0.attn_q.weight": 1,
        "blk.1.attn_q.weight": 1,
    }
    shape = shape_of(metadata, tensors, EngineSettings())
    assert shape.inputs == {"token_embd.weight": 7}
    assert [layer.tensors for layer in shape.layers] == [{"blk.0.attn_q.weight": 1}, {}, shape.inputs]
    assert sum(shape_of(metadata, tensors, EngineSettings(lazy_mode="off")).inputs.values()) == 5 * GIB + 7


def test_overridden_metadata_counts_unless_its_type_is_wrong():
    def trained(value):
        settings = EngineSettings(metadata_overrides=(("llama.context_length", value),))
        return shape_of(described("llama", context_length=4096), {}, settings).trained_context

    assert (trained(32768), trained("long")) == (32768, 4096)


@pytest.mark.parametrize("count", ["many", 2**31])
def test_a_senseless_layer_count_is_a_clear_error(tmp_path, count):
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama")
    (writer.add_string if isinstance(count, str) else writer.add_uint32)("llama.block_count", count)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    with pytest.raises(SetupError, match="its metadata is wrong"):
        read_shape(tmp_path / "m.gguf", EngineSettings())
