//! Random operands, and transfers between the host and a device.

use common::RngKey;
use nvfp4::Recipe;
use ops::{Device, HostMatrix, Matrix, MatrixShape, RmsNorm, RouterConfig, Routing, Tensor, WeightFormat, bf16};

use crate::reference::{EPSILON, create_norm_weight};
use crate::support::convert_to_f32;

/// Returns whether `D` is a GPU, whose larger tiles and chunks need larger test cases.
pub fn is_gpu<D: Device>() -> bool {
    D::PROFILE.supports_graphs
}

pub fn sample_bf16(seed: u64, count: usize) -> Vec<bf16> {
    RngKey::new(seed).sample_uniform(count, 1.0).into_iter().map(bf16::from_f32).collect()
}

pub fn upload_random<D: Device>(device: &D, seed: u64, row_count: usize, column_count: usize) -> Tensor<D, bf16> {
    device.upload(&sample_bf16(seed, row_count * column_count), column_count).unwrap()
}

pub fn download_as_f32<D: Device>(device: &D, tensor: &Tensor<D, bf16>) -> Vec<f32> {
    convert_to_f32(&device.download(tensor).unwrap())
}

/// Downloads `tensors`, which have equal row counts, and concatenates them along the columns.
pub fn download_concatenated<D: Device>(device: &D, tensors: &[&Tensor<D, bf16>]) -> Vec<f32> {
    let parts: Vec<_> = tensors.iter().map(|tensor| (download_as_f32(device, tensor), tensor.column_count())).collect();
    let iter_row = |row: usize| parts.iter().flat_map(move |(values, width)| &values[row * width..][..*width]);
    (0..tensors[0].row_count()).flat_map(iter_row).copied().collect()
}

pub fn select_rows<T: Copy>(values: &[T], column_count: usize, rows: &[u32]) -> Vec<T> {
    rows.iter().flat_map(|&row| &values[row as usize * column_count..][..column_count]).copied().collect()
}

/// Uploads the norm that [`crate::reference::apply_rms_norm`] computes.
pub fn upload_norm<D: Device>(device: &D, width: usize) -> RmsNorm<D> {
    RmsNorm { weight: device.upload(&create_norm_weight(width), width).unwrap(), epsilon: EPSILON }
}

/// Routes `token_count` tokens by random logits. `expert_count` is at most 64.
pub fn create_random_routing<D: Device>(
    device: &D,
    token_count: usize,
    expert_count: usize,
    top_k: usize,
) -> Routing<D> {
    let logits = device.upload(&RngKey::new(8).sample_uniform(token_count * 64, 1.0), 64).unwrap();
    device.route_by_softmax(&logits, RouterConfig { expert_count, top_k, renormalize: true }).unwrap()
}

/// Returns a random matrix and its values. In NVFP4, it must have two parts, which get different global scales.
pub fn create_random_matrix<D: Device>(device: &D, shape: MatrixShape, format: WeightFormat) -> (Matrix<D>, Vec<f32>) {
    let mut matrix = device.allocate_matrix(shape, format).unwrap();
    let mut values = Vec::new();
    for group_index in 0..shape.group_count {
        let source = sample_bf16(group_index as u64, shape.row_count * shape.column_count);
        let host_matrix = if format == WeightFormat::Bf16 {
            values.extend(convert_to_f32(&source));
            HostMatrix::Bf16(source)
        } else {
            // The block scales range from zero through subnormal values to the maximum.
            let part_size = source.len() / 2;
            let get_magnitude =
                |index: usize| [1.0, 0.3, 0.0, 1e-5, 1.0][index / 16 % 5] / (1 + index / part_size) as f32;
            let source: Vec<f32> =
                source.iter().enumerate().map(|(index, value)| value.to_f32() * get_magnitude(index)).collect();
            let parts: Vec<_> =
                source.chunks(part_size).map(|part| nvfp4::quantize(part, Recipe::default()).unwrap()).collect();
            values.extend(parts.iter().flat_map(nvfp4::Packed::decode));
            HostMatrix::Nvfp4(parts)
        };
        device.write_matrix_group(&mut matrix, group_index, &host_matrix).unwrap();
    }
    (matrix, values)
}
