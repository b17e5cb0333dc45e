from contextlib import closing

import gguf
import pytest

from keepwarm.engine import fit
from keepwarm.engine.context import Chunk, Context
from keepwarm.engine.fit import StateSizes, pool_tokens, state_sizes
from keepwarm.engine.header import read_metadata
from keepwarm.engine.model import Model
from keepwarm.errors import SetupError
from keepwarm.prompt import as_tokens
from keepwarm.settings import MIB, CacheSettings, EngineSettings, Settings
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


def described(architecture, **values):
    named = {f"{architecture}.{key.replace('__', '.')}": value for key, value in values.items()}
    return {"general.architecture": architecture, **named}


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


def test_the_pool_is_what_was_asked_for_or_what_fits(tiny_model, monkeypatch, caplog):
    def pool(free_mib, context=None, ram=0):
        monkeypatch.setattr(fit, "_free_ram", lambda: free_mib * MIB)
        engine = EngineSettings(context=context, gpu_layers=0)
        return pool_tokens(model, Settings(model.path, engine=engine, cache=CacheSettings(ram=ram)))

    with closing(Model(tiny_model("dense"), EngineSettings())) as model, caplog.at_level("INFO"):
        assert pool(100, context=70_000) == 70_000
        assert pool(100, context=0) == pool(64_000) == model.trained_context
        assert pool(100) == fit.SMALLEST_POOL < pool(1400, ram=200 * MIB) < pool(1400) < model.trained_context
        assert f"context: {pool(1400)} of the model's 262144 tokens" in caplog.text
