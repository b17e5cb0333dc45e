"""The routes and fields that llama-server's clients use."""

import json

import pytest

from tests.api.support import CHAT, GENERATING, MESSAGES, asking, events, saying, send


def test_a_template_tokenizes_to_the_chat_prompt_and_back(server):
    body = asking(CHAT, "Héllo 🙂")
    text = send(server, "/apply-template", body)["prompt"]
    tokens = send(server, "/tokenize", {"content": text, "add_special": True})["tokens"]
    assert len(tokens) == send(server, CHAT, body)["usage"]["prompt_tokens"]
    assert send(server, "/detokenize", {"tokens": tokens})["content"] == text


def test_pieces_that_are_not_text_come_as_bytes(server):
    tokens = send(server, "/tokenize", {"content": "a𓀀", "with_pieces": True})["tokens"]
    assert tokens[0]["piece"] == "a"
    assert b"".join(bytes(token["piece"]) for token in tokens[1:]).decode() == "𓀀"


def test_text_ids_and_a_mix_are_the_same_prompt(server):
    text = "<|im_start|>one two"
    ids = send(server, "/tokenize", {"content": text})["tokens"]
    replies = [
        send(server, "/completion", asking("/completion", prompt, return_tokens=True))
        for prompt in (text, [text], ids, [ids], [*ids[:2], " two"])
    ]
    assert len(ids) == 3
    assert {(reply["tokens_evaluated"], *reply["tokens"]) for reply in replies} == {
        (3, *replies[0]["tokens"])
    }


def test_probabilities_carry_ids_streamed_or_not(server):
    body = {"prompt": "one", "n_predict": 3, "n_probs": 5, "temperature": 0, "return_tokens": True}
    reply = send(server, "/completion", body)
    steps = reply["completion_probabilities"]
    assert (
        [step["id"] for step in steps] == [step["top_logprobs"][0]["id"] for step in steps] == reply["tokens"]
    )
    assert {len(step["top_logprobs"]) for step in steps} == {5}
    *pieces, last = events(server.client.post("/completion", json=body | {"stream": True}).text.splitlines())
    assert [piece["completion_probabilities"][0]["id"] for piece in pieces] == reply["tokens"]
    assert (last["stop"], last["stop_type"], last["truncated"]) == (True, "limit", False)


def test_chat_logprobs_cover_every_token_streamed_or_not(server):
    body = asking(CHAT, "Hi", grammar=saying("Yes."), max_tokens=99, logprobs=True, top_logprobs=2)
    reply = send(server, CHAT, body)
    ids = [step["id"] for step in reply["choices"][0]["logprobs"]["content"]]
    assert len(ids) == reply["usage"]["completion_tokens"]
    chunks = events(server.client.post(CHAT, json=body | {"stream": True}).text.splitlines())
    logprobs = filter(None, (chunk["choices"][0]["logprobs"] for chunk in chunks))
    assert [step["id"] for entry in logprobs for step in entry["content"]] == ids


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_openai_completions_stream_what_they_return(openai_client):
    options = {"model": "x", "prompt": "one", "max_tokens": 5, "seed": 7, "logprobs": 2}
    choice = openai_client.completions.create(**options).choices[0]
    chunks = list(openai_client.completions.create(**options, stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == choice.text
    assert (choice.finish_reason, chunks[-1].choices[0].finish_reason) == ("length", "length")
    assert len(choice.logprobs.token_logprobs) == 5


def test_a_stop_string_ends_the_text_and_is_named(server):
    fields = {"grammar": saying("one STOP two"), "max_tokens": 99}
    raw = send(server, "/completion", asking("/completion", "x", stop="STOP", **fields))
    assert (raw["content"][-4:], raw["stop_type"], raw["stopping_word"]) == ("one ", "word", "STOP")
    message = send(server, MESSAGES, asking(MESSAGES, "x", stop_sequences=["STOP"], **fields))
    assert (message["stop_reason"], message["stop_sequence"]) == ("stop_sequence", "STOP")


def test_a_schema_holds_raw_and_chat_replies(server):
    schema = {"enum": [{"a": 1}, {"b": [2]}]}
    raw = send(server, "/completion", asking("/completion", "x", json_schema=schema, max_tokens=200))
    output = {"type": "json_schema", "json_schema": {"schema": schema}}
    chat = send(
        server, CHAT, asking(CHAT, "x", response_format=output, reasoning_effort="none", max_tokens=200)
    )
    assert json.loads(raw["content"]) in schema["enum"]
    assert json.loads(chat["choices"][0]["message"]["content"]) in schema["enum"]


@pytest.mark.parametrize("bias", [{"500": 100}, [[500, 100], [501, False]]])
def test_logit_bias_in_either_spelling(server, bias):
    body = asking("/completion", "x", logit_bias=bias, return_tokens=True)
    assert send(server, "/completion", body)["tokens"] == [500, 500]


def test_reasoning_can_stay_in_the_content(server):
    body = asking(CHAT, "Hi", grammar=saying("Yes."), max_tokens=99, reasoning_format="none")
    assert send(server, CHAT, body)["choices"][0]["message"]["content"].endswith("Hm.\n</think>\n\nYes.")


@pytest.mark.parametrize("route", GENERATING)
def test_prompt_progress_runs_up_to_the_prompt(server, route):
    body = asking(route, f"{route} " * 500, stream=True, return_progress=True)
    frames = events(server.client.post(route, json=body).text.splitlines())
    reports = [frame["prompt_progress"] for frame in frames if "prompt_progress" in frame]
    assert reports[0]["processed"] == reports[0]["cache"]
    assert reports[-1]["processed"] == reports[-1]["total"] >= 1000


def test_the_server_describes_itself(server, openai_client):
    (model,) = openai_client.models.list()
    assert (model.id, model.max_model_len, model.meta["n_ctx"]) == ("tiny", 16384, 16384)
    assert openai_client.models.retrieve("any/name").id == "tiny"
    props = server.client.get("/props").json()
    assert props["default_generation_settings"]["n_ctx"] == 16384
    assert "<|im_start|>" in props["chat_template"]
    assert [slot["id"] for slot in server.client.get("/slots").json()] == list(range(props["total_slots"]))
    assert server.url in server.log
