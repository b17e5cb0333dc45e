"""What drafting takes of a machine by default."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import pytest

from keepwarm.engine.fit import fit
from keepwarm.engine.shape import shape_of
from keepwarm.engine.sizes import LayerState
from keepwarm.errors import NotEnoughMemory, SetupError
from keepwarm.runtime import loading
from keepwarm.runtime.draft_plan import plan_drafting
from keepwarm.settings import MIB, CacheSettings, DraftSettings, EngineSettings, Settings
from tests.engine.machines import DENSE, GIB, card, described, machine


def fitted(gib, draft=None, cache=None, **flags):
    """A large hybrid with a head. With a `cache`, the memory is RAM and there is no GPU."""
    settings = Settings(Path("m.gguf"), engine=EngineSettings(**flags), draft=draft or DraftSettings())
    shape = replace(shape_of(*DENSE, settings.engine), architecture="qwen35", mtp_bytes=400 * MIB)
    for layer in shape.layers[:-1]:
        layer.state = LayerState(layer.state.row / 4, 0, 2 * MIB)
    (shape, engine), extras, _ = plan_drafting(settings, shape, uses_gpu=not cache)
    here = machine(gib) if cache else machine(64, card("CUDA0", gib))
    return fit(shape, here, engine, cache or settings.cache, lambda *_: None, extras)


@pytest.mark.parametrize("flags", [{}, {"context": 32768}, {"context": 32768, "gpu_layers": 99}])
def test_defaults_move_no_weights_and_leave_most_of_the_pool(flags):
    taken = set()
    for gib in (quarter / 4 for quarter in range(64, 160, 3)):
        plain, drafting = fitted(gib, DraftSettings(sources=()), **flags), fitted(gib, **flags)
        assert (
            drafting.engine.gpu_layers == plain.engine.gpu_layers and drafting.tokens >= plain.tokens * 7 / 8
        )
        taken.add((drafting.engine.loads_head, drafting.engine.undo_depth))
    assert taken >= {(False, 0), (True, 3), (True, 7)}


def test_defaults_leave_the_cache_its_ram():
    cache, taken = CacheSettings(ram=8 * GIB, ram_is_default=False), set()
    for gib in range(22, 42):
        plain, drafting = (fitted(gib, draft, cache, context=4096) for draft in (DraftSettings(()), None))
        assert drafting.spare_ram >= min(plain.spare_ram, cache.ram)
        taken.add(drafting.engine.undo_depth)
    assert taken == {0, 3, 7}


@pytest.mark.parametrize(
    ("architecture", "facts", "parts", "is_used"),
    [
        ("qwen35", {}, 3, True),
        ("qwen35", {}, 2, False),
        ("qwen35", {"nextn_predict_layers": 2}, 3, False),
        ("mimo2", {"nextn_predict_layers": 2}, 3, True),
        ("deepseek2", {}, 3, False),
        ("deepseek2", {"attention__key_length_mla": 192}, 3, True),
        ("deepseek2", {"attention__key_length_mla": 192, "attention__temperature_scale": 0.1}, 3, False),
    ],
)
def test_a_head_that_the_engine_would_abort_on_is_left_out(architecture, facts, parts, is_used):
    metadata = described(architecture, block_count=4, **{"nextn_predict_layers": 1, **facts})
    tensors = {f"blk.3.nextn.{part}.weight": MIB for part in ("eh_proj", "enorm", "hnorm")[:parts]}
    shape = shape_of(metadata, tensors, EngineSettings())
    plan = plan_drafting(Settings(Path("m.gguf")), shape, uses_gpu=False)
    assert any(extra.engine.loads_head for extra in plan.extras) == is_used


@pytest.mark.parametrize(("uses_gpu", "depths"), [(True, [7, 3]), (False, [])])
def test_the_lookup_alone_is_undone_in_place_only_on_a_gpu(uses_gpu, depths):
    shape = replace(shape_of(*DENSE, EngineSettings()), architecture="qwen35")
    plan = plan_drafting(Settings(Path("m.gguf")), shape, uses_gpu=uses_gpu)
    assert [extra.engine.undo_depth for extra in plan.extras] == depths


def test_a_head_that_is_named_is_made_room_for():
    plain, named = fitted(24, DraftSettings(sources=())), fitted(24, DraftSettings(("head",)))
    assert (named.engine.loads_head, named.engine.undo_depth) == (True, 3) and named.tokens < plain.tokens


@pytest.mark.parametrize(
    ("error", "said"),
    [(NotEnoughMemory("failed to allocate"), "memory is short"), (SetupError("wrong shape"), "wrong shape")],
)
def test_a_model_that_loads_only_without_drafting_is_still_served(
    tiny_model, monkeypatch, caplog, error, said
):
    def refusing(path, settings, model=loading.Model, **more):
        if settings.loads_head:
            raise error
        return model(path, settings, **more)

    monkeypatch.setattr(loading, "Model", refusing)
    with ExitStack() as resources:
        loaded = loading.load(
            Settings(tiny_model("mtp"), engine=EngineSettings(context=256, threads=1)), resources
        )
        assert loaded.context.size == 256 and not loaded.follower and said in caplog.text
