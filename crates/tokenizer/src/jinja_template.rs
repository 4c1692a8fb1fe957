//! The Jinja environment in which transformers renders chat templates.

use std::collections::BTreeMap;

use jiff::civil::Date;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Rest, Serde, ValueKind, ValueOrKwargs, from_args};
use minijinja::{Environment, Error, Value};
use regex::Regex;
use serde::Serialize;

use crate::python_format::{JsonOptions, create_error, format_json, format_text};

/// The MiniJinja fuel of one rendering, far above what a real chat uses. One instruction, or 64 bytes that it produces,
/// costs one unit.
const FUEL_LIMIT: u64 = 20_000_000;
const TEMPLATE_NAME: &str = "chat template";

/// A compiled Jinja template.
pub struct JinjaTemplate(Environment<'static>);

impl JinjaTemplate {
    /// Compiles `source`. `special_tokens` become variables such as `eos_token`, and `strftime_now` formats `date`.
    pub fn new<'a>(
        source: &str,
        special_tokens: impl IntoIterator<Item = (&'a str, &'a str)>,
        date: Date,
    ) -> Result<Self, Error> {
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_fuel(Some(FUEL_LIMIT));
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.set_formatter(|output, _, value| match value.as_str() {
            Some(text) => Ok(output.write_str(text)?),
            None => Ok(output.write_str(&format_text(value)?)?),
        });
        environment.add_function("raise_exception", |message: String| Err::<String, _>(create_error(message)));
        environment.add_function("strftime_now", move |format: &str| {
            jiff::fmt::strtime::format(format, date.at(0, 0, 0, 0)).map_err(create_error)
        });
        environment.add_filter("tojson", convert_to_json);
        environment.add_filter("string", format_text);
        // `none` is iterable in MiniJinja but not in Python, and Qwen3-Coder's template tests for tools this way.
        environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
        // In Python, a sequence is any value with a length and subscripts.
        environment.add_test("sequence", |value: &Value| {
            matches!(value.kind(), ValueKind::Undefined | ValueKind::String | ValueKind::Seq | ValueKind::Map)
                || value.kind() == ValueKind::Iterable && value.len().is_some()
        });
        for (name, token) in special_tokens {
            environment.add_global(name.to_owned(), token.to_owned());
        }
        // transformers' `{% generation %}` only marks assistant messages, which `loss_mask` locates without it.
        let generation_tag = Regex::new(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})").expect("the pattern is valid");
        let source = generation_tag.replace_all(source, "${1}with${2}").replace("\r\n", "\n");
        environment.add_template_owned(TEMPLATE_NAME, source)?;
        Ok(Self(environment))
    }

    /// Renders `messages` as they are. `variables` cannot override `messages` or `add_generation_prompt`.
    pub fn render_messages(
        &self,
        messages: &[impl Serialize],
        variables: &serde_json::Map<String, serde_json::Value>,
        add_generation_prompt: bool,
    ) -> Result<String, Error> {
        let mut context = BTreeMap::from([("tools", Value::from(())), ("documents", Value::from(()))]);
        context.extend(variables.iter().map(|(name, value)| (name.as_str(), Value::from(Serde(value)))));
        context.insert("messages", Value::from(Serde(messages)));
        context.insert("add_generation_prompt", add_generation_prompt.into());
        self.0.get_template(TEMPLATE_NAME)?.render(Value::from(context))
    }
}

/// Implements transformers' `tojson` filter, which unlike Jinja's is `json.dumps` and does not escape HTML.
fn convert_to_json(value: &Value, arguments: Rest<ValueOrKwargs>) -> Result<String, Error> {
    let arguments = arguments.into_values();
    let (positional, keywords): (&[Value], Kwargs) = from_args(&arguments)?;
    let get_argument = |index: usize, name: &str| {
        let argument = keywords.get::<Option<Value>>(name)?.or_else(|| positional.get(index).cloned());
        Ok::<_, Error>(argument.filter(|argument| !argument.is_none()))
    };
    let parse_indent = |indent: Value| match indent.as_str() {
        Some(text) => Ok(text.to_owned()),
        None => u8::try_from(indent).map(|width| " ".repeat(width.into())),
    };
    let parse_separators =
        |pair: Value| Ok::<_, Error>((pair.get_item_by_index(0)?.to_string(), pair.get_item_by_index(1)?.to_string()));
    let options = JsonOptions {
        ensure_ascii: get_argument(0, "ensure_ascii")?.is_some_and(|flag| flag.is_true()),
        indent: get_argument(1, "indent")?.map(parse_indent).transpose()?,
        separators: get_argument(2, "separators")?.map(parse_separators).transpose()?,
        sort_keys: get_argument(3, "sort_keys")?.is_some_and(|flag| flag.is_true()),
    };
    keywords.assert_all_used()?;
    format_json(value, &options)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn render_source(source: &str) -> Result<String, Error> {
        let template = JinjaTemplate::new(source, [("eos_token", "</s>")], jiff::civil::date(2027, 1, 2))?;
        let messages = [serde_json::json!({"role": "user", "content": " <é> {{ 1 }} "})];
        template.render_messages(&messages, &Default::default(), true)
    }

    #[test]
    fn rendering_matches_transformers() {
        let source = "  {% for m in messages %}\n{{ m.content.strip() }}{{ eos_token }}\n  {% endfor %}\n\
                      {{ strftime_now('%B %d, %Y') }} {{ messages | tojson }}";
        let expected = "<é> {{ 1 }}</s>\nJanuary 02, 2027 [{\"role\": \"user\", \"content\": \" <é> {{ 1 }} \"}]";
        assert_eq!(render_source(source).unwrap(), expected);
        let source = "{% if tools is iterable %}tools{% elif messages is iterable %}none{% endif %}";
        assert_eq!(render_source(source).unwrap(), "none");
    }

    #[test]
    fn values_are_written_as_in_python() {
        for (expression, expected) in [
            (
                "[0.00001, 2.5e-7, 1e16, 0.0001, 1.0, -3, 1e100] | tojson",
                "[1e-05, 2.5e-07, 1e+16, 0.0001, 1.0, -3, 1e+100]",
            ),
            ("{'b': none, 'a': [true]} | tojson(sort_keys=true, separators=(',', ':'))", r#"{"a":[true],"b":null}"#),
            ("{1: [], 'a': [{}]} | tojson(indent=1)", "{\n \"1\": [],\n \"a\": [\n  {}\n ]\n}"),
            ("['é😀'] | tojson(true, '\t')", "[\n\t\"\\u00e9\\ud83d\\ude00\"\n]"),
            ("{'a': [0.00001, none, 'b']}", "{'a': [1e-05, None, 'b']}"),
            ("0.00001 | string", "1e-05"),
            ("['a' is sequence, {} is sequence, 1 is sequence]", "[True, True, False]"),
        ] {
            assert_eq!(render_source(&format!("{{{{ {expression} }}}}")).unwrap(), expected);
        }
    }

    #[test]
    fn raise_exception_reports_its_message() {
        let error = render_source("{{ raise_exception('no system role') }}").unwrap_err();
        assert!(error.to_string().contains("no system role"));
    }

    #[test]
    fn unbounded_templates_exceed_a_limit() {
        for source in [
            "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}",
            "{% set n = namespace(s='x') %}{% for a in range(60) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
            "{% macro recurse() %}{{ recurse() }}{% endmacro %}{{ recurse() }}",
            "{% set s = 'x' * 1000000 %}{{ s | replace('x', s) }}",
            "{{ range(9999) | list | tojson(indent='x' * 1000000) }}",
        ] {
            assert!(render_source(source).is_err(), "{source}");
        }
    }
}
