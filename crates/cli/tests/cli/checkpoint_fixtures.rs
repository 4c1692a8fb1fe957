//! Reading and writing the tensors of a project's checkpoints, and checkpoints in the formats of other tools.

use std::collections::BTreeMap;
use std::fs;

use checkpoint::{Dtype, ModelRepository, TensorReader, TensorSpec, TensorWriter};
use common::RngKey;
use half::{bf16, f16};
use nvfp4::{Recipe, decode_e4m3};
use serde_json::json;

use crate::project::Project;

#[derive(Clone, Debug, PartialEq)]
pub struct RawTensor {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

pub type TensorMap = BTreeMap<String, RawTensor>;

impl RawTensor {
    pub fn from_values(dtype: Dtype, shape: &[usize], values: &[f32]) -> Self {
        let bytes = values.iter().flat_map(|&value| match dtype {
            Dtype::BF16 => bf16::from_f32(value).to_le_bytes().to_vec(),
            Dtype::F16 => f16::from_f32(value).to_le_bytes().to_vec(),
            _ => value.to_le_bytes().to_vec(),
        });
        Self { dtype, shape: shape.to_vec(), bytes: bytes.collect() }
    }

    pub fn to_values(&self) -> Vec<f32> {
        match self.dtype {
            Dtype::BF16 => bytemuck::pod_collect_to_vec::<u8, bf16>(&self.bytes).into_iter().map(f32::from).collect(),
            Dtype::F16 => bytemuck::pod_collect_to_vec::<u8, f16>(&self.bytes).into_iter().map(f32::from).collect(),
            _ => bytemuck::pod_collect_to_vec(&self.bytes),
        }
    }
}

pub fn open_repository(project: &Project, directory: &str) -> ModelRepository {
    ModelRepository::open(project.get_path(directory).to_str().unwrap()).unwrap()
}

pub fn read_tensors(project: &Project, directory: &str) -> TensorMap {
    let reader = TensorReader::from_repository(&open_repository(project, directory)).unwrap();
    let read_tensor = |spec: TensorSpec| {
        let bytes = reader.read_raw_bytes(&spec.name, 0..spec.element_count()).unwrap();
        (spec.name, RawTensor { dtype: spec.dtype, shape: spec.shape, bytes })
    };
    reader.iter_stored_tensors().map(|tensor| read_tensor(tensor.spec)).collect()
}

/// Assigns `tensors` to shards round-robin, which puts gate and up projections in different shards.
pub fn write_shards(project: &Project, directory: &str, tensors: &TensorMap, shard_count: usize) {
    let _ = fs::remove_file(project.get_path(&format!("{directory}/model.safetensors")));
    let mut index = json!({});
    for shard_index in 0..shard_count {
        let file_name = format!("{shard_index}.safetensors");
        let shard = Vec::from_iter(tensors.iter().skip(shard_index).step_by(shard_count));
        let mut specs = Vec::new();
        for &(name, tensor) in &shard {
            index["weight_map"][name] = json!(file_name);
            specs.push(TensorSpec { name: name.clone(), dtype: tensor.dtype, shape: tensor.shape.clone() });
        }
        let write_values = |writer: &TensorWriter| {
            shard.iter().try_for_each(|(name, tensor)| writer.write_bytes(name, 0, &tensor.bytes))
        };
        TensorWriter::write_file(&project.get_path(directory).join(file_name), specs, write_values).unwrap();
    }
    project.write_file(&format!("{directory}/model.safetensors.index.json"), &index.to_string());
}

pub fn create_random_tensor(name: &str, dtype: Dtype, shape: &[usize]) -> (String, RawTensor) {
    let values = RngKey::new(0).fold_in_name(name).sample_uniform(shape.iter().product(), 0.1 + name.len() as f32);
    (name.to_owned(), RawTensor::from_values(dtype, shape, &values))
}

/// Creates a model that halfbyte can convert but not run, with shared experts, 12 layers and a draft layer.
pub fn create_unknown_family_project() -> Project {
    let project = Project::from_family("llama");
    project.write_file("model/config.json", r#"{"num_hidden_layers": 12}"#);
    let mut tensors = TensorMap::from([create_random_tensor("model.embed_tokens.weight", Dtype::BF16, &[5, 32])]);
    for layer_index in 0..13 {
        let mut add_tensor = |name: &str, dtype, shape: &[usize]| {
            tensors.extend([create_random_tensor(&format!("model.layers.{layer_index}.{name}"), dtype, shape)]);
        };
        for mlp in ["experts.0", "experts.1", "shared_experts"] {
            for projection in ["gate", "up", "down"] {
                add_tensor(&format!("mlp.{mlp}.{projection}_proj.weight"), Dtype::BF16, &[3, 32]);
            }
        }
        add_tensor("mlp.gate.weight", Dtype::BF16, &[2, 32]);
        add_tensor("mlp.gate.e_score_correction_bias", Dtype::F32, &[2]);
        add_tensor("self_attn.q_a_proj.weight", Dtype::BF16, &[4, 32]);
    }
    write_shards(&project, "model", &tensors, 3);
    project
}

/// A model in block-scaled FP8, and its dequantized copy.
pub struct Fp8Projects {
    pub fp8: Project,
    pub bf16: Project,
}

pub fn create_fp8_projects() -> Fp8Projects {
    const BLOCK_ROWS: usize = 48;
    const BLOCK_COLUMNS: usize = 80;
    let fp8 = Project::from_family("qwen3_moe");
    let bf16 = Project::from_family("qwen3_moe");
    let mut fp8_tensors = read_tensors(&fp8, "model");
    let mut bf16_tensors = read_tensors(&bf16, "model");
    for (name, tensor) in bf16_tensors.iter_mut().filter(|(name, _)| name.ends_with("_proj.weight")) {
        let shape = tensor.shape.clone();
        let column_count = shape[1];
        let scale_shape = [shape[0].div_ceil(BLOCK_ROWS), column_count.div_ceil(BLOCK_COLUMNS)];
        let scales = Vec::from_iter((0..scale_shape[0] * scale_shape[1]).map(|index| (3 + index) as f32 * 1e-4));
        let bytes = Vec::from_iter(tensor.bytes.iter().step_by(2).map(|byte| byte & 0xF7));
        let decode_element = |(index, byte): (usize, &u8)| {
            let sign = if *byte < 128 { 1.0 } else { -1.0 };
            let scale_index = index / column_count / BLOCK_ROWS * scale_shape[1] + index % column_count / BLOCK_COLUMNS;
            sign * decode_e4m3(byte & 127) * scales[scale_index]
        };
        let values = Vec::from_iter(bytes.iter().enumerate().map(decode_element));
        *tensor = RawTensor::from_values(Dtype::BF16, &shape, &values);
        fp8_tensors.insert(name.clone(), RawTensor { dtype: Dtype::F8_E4M3, shape, bytes });
        fp8_tensors.insert(format!("{name}_scale_inv"), RawTensor::from_values(Dtype::F32, &scale_shape, &scales));
    }
    write_shards(&bf16, "model", &bf16_tensors, 1);
    write_shards(&fp8, "model", &fp8_tensors, 3);
    fp8.assert_rejected("quantize model out", "is FP8, which is supported only");
    fp8.edit_json("model/config.json", |config| {
        config["quantization_config"] =
            json!({"quant_method": "fp8", "weight_block_size": [BLOCK_ROWS, BLOCK_COLUMNS]});
    });
    Fp8Projects { fp8, bf16 }
}

/// The tool whose NVFP4 checkpoint format a fixture uses.
#[derive(Clone, Copy, PartialEq)]
pub enum Nvfp4Format {
    ModelOpt,
    CompressedTensors,
}

/// Writes the project's model to `nvfp4` as another tool would, replaces `model` by the dequantized values, and returns
/// the tensors of `nvfp4`.
///
/// Global scales are powers of two, so the dequantized values are exact in bf16. They differ between the gate and up
/// projections, and in layer 0 between the query, key and value projections.
pub fn write_external_nvfp4_model(project: &Project, format: Nvfp4Format) -> TensorMap {
    let mut dequantized = read_tensors(project, "model");
    let mut quantized = TensorMap::new();
    for (name, tensor) in &mut dequantized {
        let is_quantized = tensor.shape.len() > 1 && !name.contains("2.mlp.experts.3.");
        let Some(module) = name.strip_suffix(".weight").filter(|_| is_quantized) else {
            quantized.insert(name.clone(), tensor.clone());
            continue;
        };
        let has_smaller_scale = name.contains("up_proj") || name.contains("0.self_attn.k_proj");
        let amax = if has_smaller_scale { 1536.0 / 4096.0 } else { 1536.0 / 1024.0 };
        let matrix = nvfp4::quantize_with_amax(&tensor.to_values(), amax, Recipe::default()).unwrap();
        *tensor = RawTensor::from_values(Dtype::BF16, &tensor.shape, &matrix.decode());
        let (column_count, leading_dimensions) = tensor.shape.split_last().unwrap();
        let get_shape = |values_per_element: usize| [leading_dimensions, &[column_count / values_per_element]].concat();
        let codes = RawTensor { dtype: Dtype::U8, shape: get_shape(2), bytes: matrix.codes };
        let block_scales = RawTensor { dtype: Dtype::F8_E4M3, shape: get_shape(16), bytes: matrix.scales };
        let parts = match format {
            Nvfp4Format::CompressedTensors => [
                ("weight_packed", codes),
                ("weight_scale", block_scales),
                ("weight_global_scale", RawTensor::from_values(Dtype::F32, &[1], &[1.0 / matrix.global_scale])),
            ],
            Nvfp4Format::ModelOpt => [
                ("weight", codes),
                ("weight_scale", block_scales),
                ("weight_scale_2", RawTensor::from_values(Dtype::F32, &[], &[matrix.global_scale])),
            ],
        };
        quantized.extend(parts.map(|(suffix, part)| (format!("{module}.{suffix}"), part)));
    }
    let kv_cache_scale = RawTensor::from_values(Dtype::F32, &[], &[0.1]);
    quantized.insert("model.layers.0.self_attn.k_proj.k_scale".into(), kv_cache_scale);
    fs::create_dir(project.get_path("nvfp4")).unwrap();
    for file in ["config.json", "tokenizer.json", "tokenizer_config.json"] {
        fs::copy(project.get_path("model").join(file), project.get_path("nvfp4").join(file)).unwrap();
    }
    write_shards(project, "model", &dequantized, 1);
    write_shards(project, "nvfp4", &quantized, 3);
    match format {
        Nvfp4Format::CompressedTensors => project.edit_json("nvfp4/config.json", |config| {
            config["quantization_config"] =
                json!({"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"});
        }),
        Nvfp4Format::ModelOpt => project
            .write_file("nvfp4/hf_quant_config.json", r#"{"quantization": {"quant_algo": "NVFP4", "group_size": 16}}"#),
    }
    quantized
}
