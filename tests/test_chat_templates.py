"""Token ids equal those of transformers, under every chat template that TRL bundles and for each tokenizer file."""

import contextlib
import datetime
import importlib.metadata
import json
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import jinja2
import pytest
import tokenizers
import transformers
from conftest import COMMAND, write_jsonl

TEMPLATE_PATHS = sorted(Path(importlib.metadata.distribution("trl").locate_file("trl/chat_templates")).glob("*.jinja"))
DATE = datetime.datetime(2027, 1, 2)
VOCAB_SIZE = 2048

SYSTEM = {"role": "system", "content": "Use metric units."}
QUESTION = {"role": "user", "content": " High tide at Oban? <é😀> 'a' \"b\"\n"}
ANSWER = {"role": "assistant", "content": "At noon."}
FOLLOW_UP = {"role": "user", "content": "And tomorrow?"}
REASONED_ANSWER = ANSWER | {"reasoning_content": "Consult the table."}
ARGUMENTS = {"harbor": "Mull é", "tolerance": 1e-05, "exact": True, "days": [1, 2.5e-07], "filter": {"unit": None}}
CALL = {"id": "call00001", "type": "function", "function": {"name": "get_tide", "arguments": ARGUMENTS}}
CALLING_ANSWER = {"role": "assistant", "content": "", "tool_calls": [CALL]}
RESULT = {"role": "tool", "content": "3.9 meters", "name": "get_tide", "tool_call_id": CALL["id"]}
PROPERTIES = {
    "harbor": {"type": "string", "description": "A <port> & its name", "enum": ["Oban", "Mull é"]},
    "tolerance": {"type": "number", "description": "In meters", "default": 1e-05},
    "days": {"type": "array", "description": "From today", "items": {"type": "integer"}},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["harbor"]}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Looks it up.", "parameters": SCHEMA}}
    for name in ["get_tide", "get_wind"]
]
# Each chat with the texts that its rendering must contain, or else be rejected.
CHATS = [
    ({"messages": [QUESTION]}, []),
    ({"messages": [QUESTION], "chat_template_kwargs": {"enable_thinking": False}}, []),
    ({"messages": [SYSTEM, QUESTION, ANSWER, FOLLOW_UP]}, [SYSTEM["content"], ANSWER["content"]]),
    ({"messages": [QUESTION], "tools": TOOLS}, ["get_wind"]),
    ({"messages": [QUESTION, CALLING_ANSWER, RESULT], "tools": TOOLS}, ["get_wind", "2.5e-07", RESULT["content"]]),
    ({"messages": [SYSTEM, QUESTION, ANSWER]}, [SYSTEM["content"], ANSWER["content"]]),
    ({"messages": [QUESTION, REASONED_ANSWER]}, [REASONED_ANSWER["reasoning_content"]]),
    ({"messages": [QUESTION, CALLING_ANSWER, RESULT, ANSWER]}, ["2.5e-07", RESULT["content"]]),
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A tiny model with a lossless tokenizer, whose merges keep the rendered chats short."""
    directory = tmp_path_factory.mktemp("model")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=VOCAB_SIZE + 64, max_position_embeddings=8192, **sizes)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(directory)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=VOCAB_SIZE, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([path.read_text() for path in TEMPLATE_PATHS], trainer)
    special_tokens = {"bos_token": "<s>", "eos_token": "</s>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special_tokens).save_pretrained(directory)
    return directory


@pytest.fixture(scope="module")
def reference_tokenizer(model):
    return transformers.AutoTokenizer.from_pretrained(model)


@pytest.fixture(autouse=True)
def fixed_date(monkeypatch):
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", SimpleNamespace(now=lambda: DATE))


def is_prompt(row):
    return row["messages"][-1]["role"] != "assistant"


def render_reference(tokenizer, row, template=None):
    options = {"tools": row.get("tools"), "chat_template": template, **row.get("chat_template_kwargs", {})}
    return tokenizer.apply_chat_template(
        row["messages"], add_generation_prompt=is_prompt(row), tokenize=False, **options
    )


def run_rows(model, tmp_path, rows, *arguments):
    """Runs `generate` on prompts, or `score` on complete chats."""
    write_jsonl(tmp_path / "rows.jsonl", rows)
    subcommand = ["generate", "--max-tokens", "1"] if is_prompt(rows[0]) else ["score"]
    options = ["--model", model, "--input", tmp_path / "rows.jsonl", "--device", "cpu", "--date", str(DATE.date())]
    return subprocess.run([COMMAND, *subcommand, *options, *arguments], capture_output=True, text=True, check=False)


def assert_same_tokens(model, tokenizer, tmp_path, chats, *arguments):
    """`chats` are pairs of a row and its expected text. `score` prints no ids, so its log-probabilities are compared."""
    rows, expected_texts = map(list, zip(*chats, strict=True))
    expected_ids = tokenizer(expected_texts, add_special_tokens=False).input_ids
    reference_rows = [] if is_prompt(rows[0]) else [{"input_ids": token_ids} for token_ids in expected_ids]
    result = run_rows(model, tmp_path, rows + reference_rows, *arguments)
    assert result.returncode == 0, result.stderr
    outputs = [json.loads(line) for line in result.stdout.splitlines()]
    if reference_rows:
        assert outputs[: len(rows)] == outputs[len(rows) :], expected_texts
    else:
        assert [output["input_ids"] for output in outputs] == expected_ids, expected_texts


def convert_to_parts(message):
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def serialize_arguments(message):
    function = CALL["function"] | {"arguments": json.dumps(ARGUMENTS, ensure_ascii=False)}
    return message | {"tool_calls": [CALL | {"function": function}]} if "tool_calls" in message else message


def render_in_supported_format(tokenizer, row, template_path):
    """Returns None if the template fails. Some read only lists of parts, and some only serialized arguments."""
    reads_only_parts = template_path.stem.startswith(("idefics", "llava", "smolvlm"))
    for convert_message in [convert_to_parts] if reads_only_parts else [dict, serialize_arguments]:
        with contextlib.suppress(jinja2.TemplateError, TypeError):
            messages = list(map(convert_message, row["messages"]))
            return render_reference(tokenizer, row | {"messages": messages}, template_path.read_text())
    return None


@pytest.mark.parametrize("template_path", TEMPLATE_PATHS, ids=lambda path: path.stem)
def test_trl_template_matches_transformers_or_rejects_an_omission(model, reference_tokenizer, template_path, tmp_path):
    rendered_chats = {True: [], False: []}
    for row, required_texts in CHATS:
        text = render_in_supported_format(reference_tokenizer, row, template_path)
        if text is not None and all(required_text in text for required_text in required_texts):
            rendered_chats[is_prompt(row)].append((row, text))
        else:
            result = run_rows(model, tmp_path, [row], "--chat-template", template_path)
            assert result.returncode != 0, (row, text)
            assert "the chat template " + ("" if text is None else "omits") in result.stderr
    assert rendered_chats[True]
    for chats in filter(None, rendered_chats.values()):
        assert_same_tokens(model, reference_tokenizer, tmp_path, chats, "--chat-template", template_path)


@pytest.mark.parametrize("name", ["gemma3", "glm5", "qwen3_vl"])
def test_template_that_reads_text_parts_joins_them(model, reference_tokenizer, tmp_path, name):
    [path] = [path for path in TEMPLATE_PATHS if path.stem == name]
    row = {"messages": [{"role": "user", "content": [{"type": "text", "text": text} for text in ["One. ", "Two."]]}]}
    expected = render_reference(reference_tokenizer, row, path.read_text())
    assert_same_tokens(model, reference_tokenizer, tmp_path, [(row, expected)], "--chat-template", path)


TEMPLATE = "{{ bos_token }}{{ pad_token }}{{ image_token }}{{ messages[0].content }}{{ eos_token }}"
TOOL_TEMPLATE = "{{ tools | tojson }}" + TEMPLATE
STRIPPING_TOKEN = {"content": "<b>", "lstrip": True, "rstrip": True, "normalized": False, "single_word": False}


@pytest.mark.parametrize(
    ("config", "files"),
    [
        ({"added_tokens_decoder": {"2051": {"content": "<a>"}, "2050": STRIPPING_TOKEN}}, {}),
        ({"added_tokens_decoder": {"2048": STRIPPING_TOKEN | {"content": "<s>", "special": True}}}, {}),
        ({"pad_token": "<b>", "image_token": "<a>", "additional_special_tokens": ["<c>"]}, {}),
        ({"extra_special_tokens": {"image_token": "<a>"}, "pad_token": {"__type": "AddedToken"} | STRIPPING_TOKEN}, {}),
        ({}, {"special_tokens_map.json": {"bos_token": STRIPPING_TOKEN, "additional_special_tokens": ["<c>"]}}),
        ({"added_tokens_decoder": {}}, {"special_tokens_map.json": {"bos_token": "<b>"}}),
        ({}, {"added_tokens.json": {"<c>": 2051, "<a>": 2050}}),
        ({}, {"chat_template.jinja": "1" + TEMPLATE, "additional_chat_templates/tool_use.jinja": "2" + TOOL_TEMPLATE}),
    ],
)
def test_tokenizer_files_are_read_as_in_transformers(model, tmp_path, config, files):
    directory = Path(shutil.copytree(model, tmp_path / "model"))
    templates = [{"name": "default", "template": TEMPLATE}, {"name": "tool_use", "template": TOOL_TEMPLATE}]
    base_config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    for name, content in (
        files | {"tokenizer_config.json": base_config | {"chat_template": templates} | config}
    ).items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_text(content if isinstance(content, str) else json.dumps(content))
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    messages = [{"role": "user", "content": "x <a> y <b> z <c> w <s> v"}]
    rows = [{"messages": messages}, {"messages": messages, "tools": TOOLS}]
    assert_same_tokens(directory, tokenizer, tmp_path, [(row, render_reference(tokenizer, row)) for row in rows])
