from contextlib import closing

from keepwarm.engine.model import Model
from keepwarm.settings import EngineSettings
from tests.support.quantised import quantised


def test_weights_are_repacked_but_never_for_amx(smollm2):
    """Only a CPU with AMX can fail the second half."""
    with closing(Model(quantised(smollm2, "Q4_0", range(6, 28)), EngineSettings(gpu_layers=0))) as model:
        assert "CPU_REPACK" in model.allocation.weights
        assert "AMX" not in model.allocation.weights
