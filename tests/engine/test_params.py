import gc
from contextlib import closing

import pytest

from keepwarm.cli import flags
from keepwarm.engine.context import Chunk, Context
from keepwarm.engine.model import Model
from keepwarm.engine.params import ROW_TYPES, model_params
from keepwarm.errors import SetupError
from keepwarm.prompt import as_tokens
from keepwarm.settings import EngineSettings


def logits(path, **changes):
    settings = EngineSettings(threads=1, **changes)
    with closing(Model(path, settings)) as model, closing(Context(model, settings, 256)) as context:
        return context.decode([Chunk(0, 0, as_tokens(range(300, 320)), True)])[0].copy()


@pytest.mark.parametrize(
    "changes",
    [
        {"tensor_overrides": ((r"blk\.1\.ffn", "CPU"), ("attn", "CPU"))},
        {"devices": (), "tensor_split": (3, 1), "split_mode": "none"},
        {"load_mode": "none", "lazy_mode": "off", "check_tensors": True},
        {"offload_pool": False, "offload_operations": False, "repack": False, "host_buffers": False},
    ],
)
def test_placement_leaves_the_answer_alone(tiny_model, changes):
    assert abs(logits(tiny_model("dense"), **changes) - logits(tiny_model("dense"))).max() < 0.01


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tensor_overrides": (("ffn", "Abacus"),)}, "there is no Abacus; the engine has .*CPU"),
        ({"tensor_overrides": (("ffn(", "CPU"),)}, "--override-tensor: .*ffn"),
        ({"devices": ("Abacus0",)}, "there is no Abacus0"),
        ({"tensor_split": (1,) * 99}, "99 shares"),
    ],
)
def test_impossible_placement_is_a_clear_error(tiny_model, changes, message):
    with pytest.raises(SetupError, match=message):
        logits(tiny_model("dense"), **changes)


@pytest.mark.parametrize("changes", [{"ubatch": 1}, {"batch": 2}, {"parallel": 64, "ubatch": 32}])
def test_a_batch_has_room_for_every_sequence(tiny_model, changes):
    settings = EngineSettings(threads=1, **changes)
    with (
        closing(Model(tiny_model("hybrid"), settings)) as model,
        closing(Context(model, settings, 1)) as context,
    ):
        chunks = [Chunk(sequence, 0, as_tokens([300]), True) for sequence in range(settings.parallel)]
        assert all(logits is not None for logits in context.decode(chunks))


def test_arrays_outlive_the_parameters_that_point_to_them():
    shares = model_params(EngineSettings(tensor_split=(5, 2))).tensor_split
    gc.collect()
    assert shares[:3] == [5, 2, 0]


def test_the_flags_offer_the_row_types_that_the_engine_has():
    assert set(flags.ROW_TYPES) == set(ROW_TYPES)
