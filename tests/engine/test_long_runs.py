"""Unbroken text, which overflows the stack of the engine's std::regex."""

import base64
import random
import subprocess
import sys

from keepwarm.engine.model import Model
from keepwarm.settings import EngineSettings

ROUND_TRIPS = r"""
import sys
from pathlib import Path
from keepwarm.engine.model import Model
from keepwarm.settings import EngineSettings

model = Model(Path(sys.argv[1]), EngineSettings(), vocabulary_only=True)
for unit in ("a", "模", "!", " ", "/\n", "\0"):
    text = unit * 40_000
    assert model.vocabulary.decode(model.vocabulary.encode(text)) == text, unit
"""


def test_a_huge_word_is_tokenised_whole(llama_source):
    vocabulary = llama_source / "models" / "ggml-vocab-deepseek-coder.gguf"
    subprocess.run([sys.executable, "-c", ROUND_TRIPS, vocabulary], check=True)  # a crash must not end pytest


def test_cuts_leave_the_tokens_of_a_blob_as_they_were(tiny_model):
    model = Model(tiny_model("dense"), EngineSettings(), vocabulary_only=True)
    text = base64.b64encode(random.Random(0).randbytes(40_000)).decode() + "<|im_end|>" * 2000
    assert model.vocabulary.encode(text, parse_special=True) == model.vocabulary._encode(text, False, True)
    model.close()
