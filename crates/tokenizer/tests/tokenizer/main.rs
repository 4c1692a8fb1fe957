//! Tests of message normalization, chat templates and raw text. `tests/test_chat_templates.py` compares with transformers.

mod fixtures;
mod messages;
mod raw_text;
mod templates;
