"""`halfbyte serve`, as the `openai` client sees it."""

import math

import openai
import pytest
from conftest import run_server

# The client calls /v1/completions deprecated.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Grüß Gott! 🙂"}]


@pytest.fixture(scope="module")
def client(small_moe):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HALFBYTE_TOKEN", "secret")
        with run_server("--model", small_moe, "--name", "small") as url:
            patch.undo()
            yield openai.OpenAI(base_url=f"{url}/v1", api_key="secret", max_retries=0)


def validate_response(response):
    """Validates a response, which the client itself does not."""
    return type(response).model_validate(response.to_dict())


def test_models_are_listed(client):
    assert [validate_response(model).id for model in client.models.list()] == ["small"]
    assert client.models.retrieve("small").owned_by == "halfbyte"


def test_chat_completions_match_generate(client, halfbyte, small_moe):
    options = "--samples", 3, "--max-tokens", 200, "--seed", 5, "--temperature", 0.9
    expected = halfbyte("generate", "--model", small_moe, *options, rows=[{"messages": MESSAGES}])
    request = {"model": "small", "messages": MESSAGES, "n": 3, "max_completion_tokens": 200, "seed": 5}
    request |= {"temperature": 0.9, "logprobs": True, "top_logprobs": 2, "frequency_penalty": 0, "user": "me"}
    response = validate_response(client.chat.completions.create(**request))
    chunks = [
        validate_response(chunk)
        for chunk in client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
    ]
    assert chunks[-1].usage == response.usage and response.usage.prompt_tokens == len(expected[0]["input_ids"])
    # Some tokens are parts of characters.
    assert any("�" in sample["text"] for sample in expected)
    for choice, sample in zip(response.choices, expected, strict=True):
        assert (choice.message.content, choice.finish_reason) == (sample["text"], "length")
        tokens = choice.logprobs.content
        assert [token.logprob for token in tokens] == pytest.approx(sample["logprobs"], rel=1e-7)
        assert all(
            token.top_logprobs[0].logprob >= max(token.top_logprobs[1].logprob, token.logprob) for token in tokens
        )
        token_bytes = b"".join(bytes(token.bytes) for token in tokens if not token.token.startswith("<"))
        assert token_bytes.decode(errors="replace").count("�") == sample["text"].count("�")

        streamed = [item for chunk in chunks for item in chunk.choices if item.index == choice.index]
        assert (
            "".join(item.delta.content for item in streamed) == sample["text"] and streamed[0].delta.role == "assistant"
        )
        assert [token for item in streamed for token in item.logprobs.content] == tokens
        assert [item.finish_reason for item in streamed] == [None] * (len(streamed) - 1) + ["length"]

    with client.chat.completions.stream(**{**request, "n": 1}) as stream:
        assert stream.until_done().current_completion_snapshot.choices[0].message.content == expected[0]["text"]


def test_completions_take_texts_and_ids_and_stop_at_a_text(client, halfbyte, small_moe):
    rows = [{"prompt": "One, two"}, {"prompt": "Three"}]
    expected = halfbyte("generate", "--model", small_moe, "--max-tokens", 16, rows=rows)
    for prompt in [row["prompt"] for row in rows], [sample["input_ids"] for sample in expected]:
        response = client.completions.create(
            model="small", prompt=prompt, seed=0, logprobs=3, extra_body={"return_token_ids": True}
        )
        for choice, sample in zip(validate_response(response).choices, expected, strict=True):
            assert (choice.text, choice.token_ids) == (sample["text"], sample["output_ids"])
            actual = choice.logprobs
            assert all(
                choice.text[start:].startswith(token)
                for start, token in zip(actual.text_offset, actual.tokens, strict=True)
            )
            assert all(len(top) in (3, 4) and sum(map(math.exp, top.values())) < 1 for top in actual.top_logprobs)

    # The stop string starts within one token and ends within a later one.
    start = response.choices[0].logprobs.text_offset[5] - 1
    text, request = expected[0]["text"], {"model": "small", "prompt": "One, two", "seed": 0}
    request["stop"] = ["never", text[start : start + 12]]
    choice = client.completions.create(**request).choices[0]
    assert (choice.text, choice.finish_reason) == (text[:start], "stop")
    assert "".join(chunk.choices[0].text for chunk in client.completions.create(**request, stream=True)) == text[:start]


def test_samples_without_a_seed_differ(client):
    texts = {client.completions.create(model="small", prompt="One").choices[0].text for _ in range(3)}
    assert len(texts) == 3


def test_rejections_raise_the_matching_client_errors(client):
    for error, expected, settings in [
        (openai.NotFoundError, "`other`", {"model": "other"}),
        (openai.BadRequestError, "`presence_penalty` is not supported", {"presence_penalty": 0.5}),
        (openai.BadRequestError, "`response_format` is not supported", {"response_format": {"type": "json_object"}}),
        (openai.BadRequestError, "context of 8192", {"max_tokens": 8192}),
        (openai.BadRequestError, "only text", {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}),
    ]:
        for stream in False, True:
            with pytest.raises(error, match=expected):
                client.chat.completions.create(**{"model": "small", "messages": MESSAGES, **settings}, stream=stream)
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()
