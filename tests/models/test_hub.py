import shutil

import gguf
import pytest

from keepwarm.engine.model import Model
from keepwarm.errors import SetupError
from keepwarm.models.choice import choose
from keepwarm.models.hub import fetch_model, find_head
from keepwarm.settings import EngineSettings
from tests.support.gguf_files import finish

SPLIT = ["Q6_K/m-Q6_K-00001-of-00002.gguf", "Q6_K/m-Q6_K-00002-of-00002.gguf"]
FILES = [
    "README.md",
    "m-BF16.gguf",
    "m-F16.gguf",
    "m-Q8_0.gguf",
    "m-UD-Q4_K_XL.gguf",
    "m.q4_k_m.gguf",
    *SPLIT,
]


@pytest.mark.parametrize(
    ("files", "quant", "file", "chosen"),
    [
        (FILES, "", None, ["m.q4_k_m.gguf"]),
        (["a-F16.gguf", "a-Q8_0.gguf"], "", None, ["a-Q8_0.gguf"]),
        (["imatrix.gguf", "mmproj-Q8_0.gguf", "z-Q2_K.gguf"], "", None, ["z-Q2_K.gguf"]),
        (FILES, "f16", None, ["m-F16.gguf"]),
        (FILES, "UD-Q4_K_XL", None, ["m-UD-Q4_K_XL.gguf"]),
        (FILES[::-1], "Q6_K", None, SPLIT),
        (FILES, "Q8_0", "m-BF16.gguf", ["m-BF16.gguf"]),
        (FILES, "", SPLIT[1], SPLIT),
    ],
)
def test_choice_of_file(files, quant, file, chosen):
    assert choose(files, quant, file) == chosen


@pytest.mark.parametrize(
    ("spec", "file", "message"),
    [
        ("o/m:Q4_K", None, r"no Q4_K quant; it has .*m-Q8_0\.gguf"),
        ("o/m:(", None, r"no \( quant"),
        ("o/m", "other.gguf", r"no GGUF file other\.gguf"),
        ("o/torn", None, "lacks the part .*00002-of-00002"),
        ("o/empty", None, "no GGUF or safetensors model"),
        ("o/missing", None, "no such repository"),
        ("o/m/extra", None, "expected OWNER/NAME"),
    ],
)
def test_what_cannot_be_served_says_why(hub, spec, file, message):
    hub.repos = {
        "o/m": dict.fromkeys(FILES, b"x"),
        "o/torn": {SPLIT[0]: b"x"},
        "o/empty": {"README.md": b"x"},
    }
    with pytest.raises(SetupError, match=message):
        fetch_model(spec, file)
    assert hub.downloads == []


def test_only_the_chosen_file_is_downloaded_once_and_shows_progress(hub, capfd, monkeypatch):
    monkeypatch.setenv("TQDM_POSITION", "-1")  # show the bar even though this is no terminal
    hub.repos["o/m"] = {name: name.encode() for name in FILES}
    assert fetch_model("o/m:Q8_0").read_bytes() == b"m-Q8_0.gguf"
    assert "100%" in capfd.readouterr().err
    assert fetch_model("o/m:Q8_0").read_bytes() == b"m-Q8_0.gguf"
    assert hub.downloads == ["m-Q8_0.gguf"]


def test_a_changed_file_is_downloaded_again(hub):
    for content in (b"old", b"new"):
        hub.repos["o/m"] = {"m.gguf": content}
        assert fetch_model("o/m").read_bytes() == content


def test_downloads_serve_when_the_hub_is_away(hub):
    hub.repos["o/m"] = {name: name.encode() for name in FILES}
    split = fetch_model("o/m:Q6_K")
    hub.repos["o/m"]["README.md"] = b"a later revision"
    whole = fetch_model("o/m:Q8_0")
    assert fetch_model("o/m:Q6_K", offline=True) == split
    with pytest.raises(SetupError, match="--offline is set"):
        fetch_model("o/m:F16", offline=True)
    hub.stop()
    assert (fetch_model("o/m:Q6_K"), fetch_model("o/m:Q8_0")) == (split, whole)
    with pytest.raises(SetupError, match="cannot download o/m:F16: ConnectError"):
        fetch_model("o/m:F16")


def test_a_gated_model_needs_its_token(hub):
    hub.repos["o/m"], hub.token = {"m.gguf": b"x"}, "made-up"
    with pytest.raises(SetupError, match=r"gated.*HF_TOKEN"):
        fetch_model("o/m")
    assert fetch_model("o/m", token="made-up").read_bytes() == b"x"


@pytest.mark.slow
def test_the_engine_loads_a_split_download_in_either_layout(hub, tiny_model, tmp_path):
    whole = gguf.GGUFReader(tiny_model("dense"))
    writer = gguf.GGUFWriter(tmp_path / "m-F16.gguf", "llama", split_max_tensors=15)
    for name, field in whole.fields.items():
        if not name.startswith(("GGUF.", "general.")):
            writer.add_key_value(name, field.contents(), *field.types)
    for tensor in whole.tensors:
        writer.add_tensor(tensor.name, tensor.data)
    finish(writer)
    hub.repos["o/m"] = {f"F16/{part.name}": part.read_bytes() for part in tmp_path.glob("*.gguf")}

    def check_load():
        model = Model(fetch_model("o/m:F16"), EngineSettings())
        assert len(hub.downloads) == 3
        assert model.parameters == sum(tensor.n_elements for tensor in whole.tensors)
        model.close()

    check_load()
    shutil.rmtree(tmp_path / "hub")
    (flat := tmp_path / "user/llama.cpp").mkdir(parents=True)
    for part in list(tmp_path.glob("*.gguf")):
        part.rename(flat / f"o_m_F16_{part.name}")
    check_load()


def test_a_head_in_a_file_of_its_own_is_found_and_then_found_offline(hub):
    hub.repos = {"o/plain": dict.fromkeys(FILES, b"x")}
    hub.repos["o/m"] = dict.fromkeys([*FILES, "mtp-m-F16.gguf", "mtp-m-Q8_0.gguf"], b"x")
    assert [find_head(repo) for repo in ("o/plain", "o/m:F16", "o/m:Q6_K")] == [
        None,
        "mtp-m-F16.gguf",
        "mtp-m-Q8_0.gguf",
    ]
    fetch_model("o/m", "mtp-m-Q8_0.gguf")
    assert find_head("o/m", offline=True) == "mtp-m-Q8_0.gguf"
