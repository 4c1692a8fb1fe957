//! Random weights, generated on the device, whose routing resembles that of a trained model.

use common::RngKey;
use model::{MatrixRequest, WeightRole, WeightSource};
use ops::{Device, HostMatrix, Matrix, MatrixShape, bf16};

pub struct RandomWeights {
    pub rng_key: RngKey,
    /// Whether routers send most tokens to a few experts. Otherwise the load is approximately balanced.
    pub has_skewed_routing: bool,
}

impl<D: Device> WeightSource<D> for RandomWeights {
    fn load_matrix(&self, device: &D, request: &MatrixRequest) -> model::Result<Matrix<D>> {
        let rng_key = self.rng_key.fold_in_name(&request.get_first_local_tensor_name());
        let mut matrix = device.allocate_matrix(request.shape, request.format())?;
        if self.has_skewed_routing && matches!(request.spec.role, WeightRole::Router) {
            device.write_matrix_group(&mut matrix, 0, &create_skewed_router(request.shape, rng_key))?;
        } else {
            device.randomize_matrix(&mut matrix, rng_key, get_standard_deviation(&request.spec.role))?;
        }
        Ok(matrix)
    }
}

fn get_standard_deviation(role: &WeightRole) -> f32 {
    match role {
        // Large embeddings keep tokens distinct. A tied embedding stays small, because as an LM head, unit weights
        // would make every prediction certain.
        WeightRole::Embedding => 1.0,
        // Random attention averages its context, so a large output would make all tokens route to the same experts.
        WeightRole::AttentionOutput => 0.002,
        _ => 0.02,
    }
}

/// Scales each expert's row down with its index. An expert whose logit has a low variance is seldom in the top k.
fn create_skewed_router(shape: MatrixShape, rng_key: RngKey) -> HostMatrix {
    let create_row = |expert_index| {
        rng_key.fold_in(expert_index).sample_uniform(shape.column_count, 0.3 / (8 + expert_index) as f32)
    };
    HostMatrix::Bf16((0..shape.row_count as u64).flat_map(create_row).map(bf16::from_f32).collect())
}
