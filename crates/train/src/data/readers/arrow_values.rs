//! Converts Arrow values to the JSON from which they would have been written.

use arrow_array::cast::AsArray;
use arrow_array::types::{
    Date32Type, Date64Type, Decimal32Type, Decimal64Type, Decimal128Type, Decimal256Type, DurationMicrosecondType,
    DurationMillisecondType, DurationNanosecondType, DurationSecondType, Float16Type, Float32Type, Float64Type,
    Int8Type, Int16Type, Int32Type, Int64Type, Time32MillisecondType, Time32SecondType, Time64MicrosecondType,
    Time64NanosecondType, TimestampMicrosecondType, TimestampMillisecondType, TimestampNanosecondType,
    TimestampSecondType, UInt8Type, UInt16Type, UInt32Type, UInt64Type,
};
use arrow_array::{Array, ArrayRef};
use arrow_schema::{DataType, Field, TimeUnit};
use parquet::record::Field as ParquetValue;
use serde_json::{Map, Value};

use crate::data::error::ValueError;

const JSON_EXTENSION_NAME: &str = "arrow.json";
const MILLISECONDS_PER_DAY: i64 = 86_400_000;

type Result<T> = std::result::Result<T, ValueError>;

/// Converts entry `index` of `array`, the column `field`.
///
/// Arrow gives each struct in a column the fields of all the others, as nulls. If `is_model_input`, those are removed
/// inside lists, such as messages and tools, where a chat template would print them.
pub fn convert_value(field: &Field, array: &ArrayRef, index: usize, is_model_input: bool) -> Result<Value> {
    ValueConverter { is_model_input, is_in_list: false }.convert_entry(field, array, index)
}

#[derive(Clone, Copy)]
struct ValueConverter {
    is_model_input: bool,
    is_in_list: bool,
}

impl ValueConverter {
    fn convert_entry(self, field: &Field, array: &ArrayRef, index: usize) -> Result<Value> {
        if array.is_null(index) {
            return Ok(Value::Null);
        }
        match array.data_type() {
            DataType::Utf8 => convert_text(field, array.as_string::<i32>().value(index)),
            DataType::LargeUtf8 => convert_text(field, array.as_string::<i64>().value(index)),
            DataType::Utf8View => convert_text(field, array.as_string_view().value(index)),
            DataType::Binary => self.convert_bytes(field, array.as_binary::<i32>().value(index)),
            DataType::LargeBinary => self.convert_bytes(field, array.as_binary::<i64>().value(index)),
            DataType::BinaryView => self.convert_bytes(field, array.as_binary_view().value(index)),
            DataType::FixedSizeBinary(_) => self.convert_bytes(field, array.as_fixed_size_binary().value(index)),
            DataType::List(item) => self.convert_list(item, &array.as_list::<i32>().value(index)),
            DataType::LargeList(item) => self.convert_list(item, &array.as_list::<i64>().value(index)),
            DataType::ListView(item) => self.convert_list(item, &array.as_list_view::<i32>().value(index)),
            DataType::LargeListView(item) => self.convert_list(item, &array.as_list_view::<i64>().value(index)),
            DataType::FixedSizeList(item, _) => self.convert_list(item, &array.as_fixed_size_list().value(index)),
            DataType::Dictionary(..) => {
                let entry = array.slice(index, 1);
                let dictionary = entry.as_any_dictionary();
                self.convert_entry(field, dictionary.values(), dictionary.normalized_keys()[0])
            }
            DataType::Struct(fields) => {
                let mut object = Map::new();
                for (field, child) in fields.iter().zip(array.as_struct().columns()) {
                    let is_absent = child.is_null(index) || child.data_type().is_null();
                    if !(is_absent && self.is_model_input && self.is_in_list) {
                        object.insert(field.name().clone(), self.convert_entry(field, child, index)?);
                    }
                }
                Ok(object.into())
            }
            DataType::Map(..) => {
                let entries = array.as_map().value(index);
                let convert_part = |part_index: usize, entry_index| {
                    self.convert_entry(&entries.fields()[part_index], entries.column(part_index), entry_index)
                };
                let convert_pair = |entry_index| {
                    let key = convert_part(0, entry_index)?;
                    Ok((key.as_str().map_or_else(|| key.to_string(), str::to_owned), convert_part(1, entry_index)?))
                };
                (0..entries.len()).map(convert_pair).collect::<Result<Map<_, _>>>().map(Value::Object)
            }
            data_type => convert_scalar(array, index).ok_or_else(|| ValueError::UnsupportedType(data_type.clone())),
        }
    }

    fn convert_list(self, item_field: &Field, items: &ArrayRef) -> Result<Value> {
        let converter = Self { is_in_list: true, ..self };
        (0..items.len()).map(|index| converter.convert_entry(item_field, items, index)).collect()
    }

    /// Many writers store text as binary. Other bytes become base64, which only a reward can use.
    fn convert_bytes(self, field: &Field, bytes: &[u8]) -> Result<Value> {
        match str::from_utf8(bytes) {
            Ok(text) => convert_text(field, text),
            Err(_) if self.is_model_input => Err(ValueError::BinaryIsNotText),
            Err(_) => Ok(ParquetValue::Bytes(bytes.to_vec().into()).to_json_value()),
        }
    }
}

fn convert_text(field: &Field, text: &str) -> Result<Value> {
    if field.extension_type_name() == Some(JSON_EXTENSION_NAME) {
        return text.parse().map_err(ValueError::InvalidJson);
    }
    Ok(text.into())
}

/// Converts a number, a date or a time, or returns `None` for other types. Non-finite floats become null.
fn convert_scalar(array: &ArrayRef, index: usize) -> Option<Value> {
    use TimeUnit::{Microsecond, Millisecond, Nanosecond, Second};
    macro_rules! get_entry {
        ($arrow_type:ty) => {
            array.as_primitive::<$arrow_type>().value(index)
        };
    }
    let temporal_value = match array.data_type() {
        DataType::Date32 => ParquetValue::Date(get_entry!(Date32Type)),
        DataType::Date64 => ParquetValue::Date(get_entry!(Date64Type).div_euclid(MILLISECONDS_PER_DAY) as i32),
        DataType::Time32(Second) => ParquetValue::TimeMillis(get_entry!(Time32SecondType).saturating_mul(1000)),
        DataType::Time32(Millisecond) => ParquetValue::TimeMillis(get_entry!(Time32MillisecondType)),
        DataType::Time64(Microsecond) => ParquetValue::TimeMicros(get_entry!(Time64MicrosecondType)),
        DataType::Timestamp(Second, _) => {
            ParquetValue::TimestampMillis(get_entry!(TimestampSecondType).saturating_mul(1000))
        }
        DataType::Timestamp(Millisecond, _) => ParquetValue::TimestampMillis(get_entry!(TimestampMillisecondType)),
        DataType::Timestamp(Microsecond, _) => ParquetValue::TimestampMicros(get_entry!(TimestampMicrosecondType)),
        data_type => {
            return Some(match data_type {
                DataType::Null => Value::Null,
                DataType::Boolean => array.as_boolean().value(index).into(),
                DataType::Int8 => get_entry!(Int8Type).into(),
                DataType::Int16 => get_entry!(Int16Type).into(),
                DataType::Int32 => get_entry!(Int32Type).into(),
                DataType::Int64 => get_entry!(Int64Type).into(),
                DataType::UInt8 => get_entry!(UInt8Type).into(),
                DataType::UInt16 => get_entry!(UInt16Type).into(),
                DataType::UInt32 => get_entry!(UInt32Type).into(),
                DataType::UInt64 => get_entry!(UInt64Type).into(),
                DataType::Float16 => f64::from(get_entry!(Float16Type)).into(),
                DataType::Float32 => f64::from(get_entry!(Float32Type)).into(),
                DataType::Float64 => get_entry!(Float64Type).into(),
                DataType::Decimal32(..) => array.as_primitive::<Decimal32Type>().value_as_string(index).into(),
                DataType::Decimal64(..) => array.as_primitive::<Decimal64Type>().value_as_string(index).into(),
                DataType::Decimal128(..) => array.as_primitive::<Decimal128Type>().value_as_string(index).into(),
                DataType::Decimal256(..) => array.as_primitive::<Decimal256Type>().value_as_string(index).into(),
                DataType::Time64(Nanosecond) => get_entry!(Time64NanosecondType).into(),
                DataType::Timestamp(Nanosecond, _) => get_entry!(TimestampNanosecondType).into(),
                DataType::Duration(Second) => get_entry!(DurationSecondType).into(),
                DataType::Duration(Millisecond) => get_entry!(DurationMillisecondType).into(),
                DataType::Duration(Microsecond) => get_entry!(DurationMicrosecondType).into(),
                DataType::Duration(Nanosecond) => get_entry!(DurationNanosecondType).into(),
                _ => return None,
            });
        }
    };
    Some(temporal_value.to_json_value())
}
