//! Normalizes tool definitions and tool calls to transformers' format.

use serde_json::{Map, Value, json};

use crate::embedded_json::{is_blank_string, parse_embedded_json};
use crate::error::{Error, Result};

/// The keys under which a call has its arguments: OpenAI's, Anthropic's, Llama's and LangChain's.
const ARGUMENT_KEYS: [&str; 4] = ["arguments", "input", "parameters", "args"];
/// The keywords of JSON Schema whose values are data, in which null is meaningful.
const DATA_KEYWORDS: [&str; 4] = ["default", "const", "enum", "examples"];

type Object = Map<String, Value>;

/// Parses tool definitions. With `is_legacy`, they are OpenAI's `functions`, which lack the wrapper of `tools`.
pub fn parse_tools(key: &str, value: &Value, is_legacy: bool) -> Result<Vec<Value>> {
    let parse_tool = |mut tool: Object| {
        if let Some(function) = tool.get_mut("function") {
            *function = parse_function(parse_object("function", function)?)?;
            return Ok(tool.into());
        }
        let needs_wrapper = is_legacy || tool.contains_key("input_schema");
        let function = parse_function(tool)?;
        Ok(if needs_wrapper { json!({"type": "function", "function": function}) } else { function })
    };
    parse_objects(key, value, "a list of tools")?.into_iter().map(parse_tool).collect()
}

/// Parses one tool call or a list of them. Each becomes `{"type": "function", "function": {"name", "arguments"}}`.
pub fn parse_tool_calls(key: &str, value: &Value) -> Result<Vec<Value>> {
    parse_objects(key, value, "a list of tool calls")?.into_iter().map(parse_tool_call).collect()
}

fn parse_tool_call(mut call: Object) -> Result<Value> {
    let mut function = match call.get("function") {
        Some(function) => parse_object("function", function)?,
        None => {
            let mut function = std::mem::take(&mut call);
            function.shift_remove("type");
            call.extend(function.shift_remove_entry("id"));
            call.insert("type".into(), "function".into());
            function
        }
    };
    if !function.get("name").and_then(Value::as_str).is_some_and(|name| !name.is_empty()) {
        return Err(Error::MissingFunctionName);
    }
    let argument_key = ARGUMENT_KEYS.into_iter().find(|key| function.contains_key(*key));
    let arguments = match argument_key.map(|key| (key, &function[key])) {
        Some((key, value)) if !is_blank_string(value) => parse_embedded_json(key, value, "an object")?,
        _ => Object::new(),
    };
    function.retain(|key, _| key == "arguments" || Some(key.as_str()) != argument_key);
    function.insert("arguments".into(), arguments.into());
    call.insert("function".into(), function.into());
    call.entry("type").or_insert("function".into());
    Ok(call.into())
}

/// Parses the schema of a function definition, which Anthropic names `input_schema`.
fn parse_function(function: Object) -> Result<Value> {
    let mut fields = Object::new();
    for (key, mut value) in function {
        if key != "parameters" && key != "input_schema" {
            fields.insert(key, value);
        } else if !is_blank_string(&value) {
            value = parse_embedded_json(&key, &value, "a JSON schema")?;
            normalize_schema(&mut value)?;
            fields.insert("parameters".into(), value);
        }
    }
    Ok(fields.into())
}

/// Removes the nulls with which columnar formats fill the fields that only other schemas have.
fn normalize_schema(schema: &mut Value) -> Result<()> {
    match schema {
        Value::Array(schemas) => schemas.iter_mut().try_for_each(normalize_schema)?,
        Value::Object(keywords) => {
            keywords.retain(|keyword, value| !value.is_null() || keyword == "default" || keyword == "const");
            for (keyword, value) in keywords {
                if keyword == "properties" && (value.is_object() || value.is_string()) {
                    let mut properties = parse_object(keyword, value)?;
                    properties.values_mut().try_for_each(normalize_schema)?;
                    *value = properties.into();
                } else if !DATA_KEYWORDS.contains(&keyword.as_str()) {
                    normalize_schema(value)?;
                }
            }
        }
        _ => {}
    }
    Ok(())
}

/// Parses one object or a list of objects, where the list and each object may be a JSON string.
fn parse_objects(key: &str, value: &Value, expected: &'static str) -> Result<Vec<Object>> {
    if is_blank_string(value) {
        return Ok(Vec::new());
    }
    match parse_embedded_json(key, value, expected)? {
        Value::Null => Ok(Vec::new()),
        object @ Value::Object(_) => Ok(vec![parse_object(key, &object)?]),
        list => {
            let items: Vec<Value> = parse_embedded_json(key, &list, expected)?;
            items.iter().enumerate().map(|(index, item)| parse_object(&format!("{key}[{index}]"), item)).collect()
        }
    }
}

/// Parses an object or its JSON string, without its null fields.
fn parse_object(key: &str, value: &Value) -> Result<Object> {
    let mut object: Object = parse_embedded_json(key, value, "an object")?;
    object.retain(|_, value| !value.is_null());
    Ok(object)
}
